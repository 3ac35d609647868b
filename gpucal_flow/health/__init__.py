"""Is this GPU fit to use? Pure rules over a Recording, one topic a file."""

from gpucal_flow.health import driver, memory_errors, requirements, slowdown, xids
from gpucal_flow.record.findings import Rule

RUN_RULES: tuple[Rule, ...] = (
    driver.driver,
    driver.gpu_count,
    driver.device_lost,
    driver.driver_hang,
    driver.readings,
    driver.torch_sees_gpu,
    xids.xid,
    memory_errors.ecc_uncorrected,
    memory_errors.ecc_corrected,
    slowdown.hardware_slowdown,
    slowdown.thermal_slowdown,
)

GATE_RULES: tuple[Rule, ...] = (
    requirements.free_memory,
    requirements.max_temperature,
    requirements.gpu_name,
    requirements.driver_version,
    requirements.compute_capability,
)
