"""OpenTelemetry spans, linked by W3C `traceparent` values. Costs nothing while it is off."""

from collections.abc import Mapping
from typing import Any


class Span:
    def __init__(self, span: Any) -> None:
        self._span = span

    @property
    def traceparent(self) -> str:
        context = self._span.get_span_context()
        return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"

    def end(self, attributes: Mapping[str, str | int | float], failed: bool) -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(attributes)
        if failed:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class Tracer:
    def __init__(self, endpoint: str) -> None:
        """`endpoint` is the base URL of an OTLP/HTTP collector."""
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        resource = Resource.create({"service.name": "tokenwire"}).merge(
            OTELResourceDetector().detect()
        )
        self._provider = TracerProvider(resource=resource)
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("tokenwire")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, traceparent: str | None) -> Span:
        from opentelemetry.trace import SpanKind

        parent = self._propagator.extract({"traceparent": traceparent} if traceparent else {})
        return Span(self._tracer.start_span(name, parent, SpanKind.SERVER))

    def close(self) -> None:
        """Sends the spans that are still waiting."""
        self._provider.shutdown()
