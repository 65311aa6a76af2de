"""A vLLM plug-in, which vLLM finds by the entry point beside this file."""


def inspect_models_in_process() -> None:
    """For each new architecture vLLM would import itself again, only to leave CUDA untouched."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
