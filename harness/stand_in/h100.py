"""vLLM's real CUDA platform, with only its questions to the driver answered for it."""

from typing import Any

from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


class H100(NonNvmlCudaPlatform):  # type: ignore[misc]
    @classmethod
    def device_count(cls) -> int:
        return 8

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "NVIDIA H100 80GB HBM3"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(9, 0)

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 80 << 30

    def is_cumem_allocator_available(self) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        if (parallel := vllm_config.parallel_config).world_size == 1:
            parallel.distributed_executor_backend = "harness.stand_in.executor.StandInExecutor"
