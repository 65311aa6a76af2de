"""deploy/inference-pool.yaml against the rules of its resource, and against the deployment.

No package has the resource's schema. This one restates the fields and rules of the extension's
`api/v1/inferencepool_types.go`.
"""

import jsonschema
import pytest
import yaml

from harness.processes import ROOT


def closed(required, **properties):
    shape = {"type": "object", "additionalProperties": False}
    return shape | {"properties": properties, "required": required.split()}


NAME = {"type": "string", "minLength": 1, "maxLength": 253}
PORT = closed("number", number={"type": "integer", "minimum": 1, "maximum": 65535})
LABELS = {"type": "object", "minProperties": 1, "additionalProperties": {"type": "string"}}
SCHEMA = closed(
    "apiVersion kind metadata spec",
    apiVersion={"const": "inference.networking.k8s.io/v1"},
    kind={"const": "InferencePool"},
    metadata=closed("name", name=NAME),
    spec=closed(
        "selector targetPorts endpointPickerRef",
        selector=closed("matchLabels", matchLabels=LABELS),
        targetPorts={"type": "array", "minItems": 1, "items": PORT},
        endpointPickerRef=closed(
            "name port", name=NAME, port=PORT, failureMode={"enum": ["FailOpen", "FailClose"]}
        ),
    ),
)


def test_the_pool_fits_its_schema_and_selects_the_replicas_rest_port():
    pool = yaml.safe_load((ROOT / "deploy/inference-pool.yaml").read_text())
    jsonschema.validate(pool, SCHEMA)
    pod = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"][
        "template"
    ]
    assert pool["spec"]["selector"]["matchLabels"] == pod["metadata"]["labels"]
    port = {"name": "http", "containerPort": pool["spec"]["targetPorts"][0]["number"]}
    assert port in pod["spec"]["containers"][0]["ports"]
    pool["spec"]["targetPortNumber"] = 8000
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(pool, SCHEMA)
