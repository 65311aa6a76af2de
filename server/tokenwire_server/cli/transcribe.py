"""`tokenwire transcribe`: prints each segment as it comes."""

from google.protobuf.json_format import MessageToDict

from tokenwire_server.cli.settings import TranscribeSettings
from tokenwire_server.cli.terminal import connected, print_json, printable
from tokenwire_server.gateway.translate import subtitles


def transcribe(settings: TranscribeSettings) -> None:
    with connected(settings) as client:
        stream = client.transcribe_stream(
            settings.file,
            language=settings.language,
            translate=settings.translate,
            prompt=settings.prompt,
            timestamps=settings.format != "text",
        )
        if settings.format == "json":
            options = {
                "preserving_proto_field_name": True,
                "always_print_fields_with_no_presence": True,
            }
            print_json(MessageToDict(stream.reply(), **options))  # type: ignore[arg-type]
            return
        segments = (chunk.segment for chunk in stream if chunk.HasField("segment"))
        lines = (f"{segment.text.strip()}\n" for segment in segments)
        for text in (
            lines if settings.format == "text" else subtitles.cues(segments, settings.format)
        ):
            print(printable(text), end="", flush=True)
