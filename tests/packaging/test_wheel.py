"""The wheel, built from the sdist and installed in a clean environment outside the checkout."""

import re
import subprocess
import sys
import tarfile
import zipfile

from harness.processes import BIN, ROOT, SMOLLM2, Tokenwire

FOR_GRPC = "grpcio", "grpcio-status", "protobuf", "googleapis-common-protos", "typing-extensions"
FOR_SCHEMAS = "pydantic", "pydantic-core", "annotated-types", "typing-inspection"
CHAT = """
import sys, tokenwire
assert "site-packages" in tokenwire.__file__
with tokenwire.Client(sys.argv[1]) as llm:
    question = [{"role": "user", "content": "What is the capital of France?"}]
    print(llm.chat(question, temperature=0, max_tokens=20).text)
"""


def test_the_wheel_holds_the_protos_installs_light_and_chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    protos = {str(path.relative_to(ROOT)) for path in ROOT.glob("protos/**/*.proto")}
    with zipfile.ZipFile(wheel) as built, tarfile.open(sdist) as source:
        assert {"tokenwire/py.typed", *(f"tokenwire/{p}" for p in protos)} < set(built.namelist())
        assert {"LICENSE", *protos} < {name.partition("/")[2] for name in source.getnames()}

    subprocess.run([sys.executable, "-m", "venv", "clean"], check=True)
    bin = tmp_path / "clean/bin"
    subprocess.run([bin / "pip", "install", "--quiet", wheel], check=True)
    installed = subprocess.check_output([bin / "pip", "freeze"], text=True)
    names = {re.split("[= ]", line)[0].replace("_", "-") for line in installed.splitlines()}
    assert names <= {"tokenwire", *FOR_GRPC, *FOR_SCHEMAS}
    (line,) = subprocess.run(
        [bin / "tokenwire"], capture_output=True, text=True
    ).stderr.splitlines()
    assert "pip install '.[server]'" in line

    # As the Makefile installs it, so that uv has the packages in its cache.
    torch = ("--find-links", ROOT / ".tools/uv/wheels", "-r", ROOT / "requirements/torch.txt")
    install = (BIN / "uv", "pip", "install", "--quiet", "--python", bin / "python")
    subprocess.run([*install, f"{wheel}[torch]", *torch], check=True)
    with Tokenwire("serve", SMOLLM2, program=[bin / "tokenwire"]) as server:
        assert "Paris" in subprocess.check_output(
            [bin / "python", "-c", CHAT, server.target], text=True
        )
