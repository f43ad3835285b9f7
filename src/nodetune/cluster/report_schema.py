"""The schema of a node's answer to `/samples`."""

from typing import Annotated, Any, cast, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from nodetune.model import documents
from nodetune.model.gpu import Gpu, Sample, SamplerReport, read_gpus

Amount = Annotated[float, Field(ge=0, le=1e12, allow_inf_nan=False, strict=True)]
_Percent = Annotated[Amount, Field(le=100)]
_CLOCK_SLACK_S, _MOST_SAMPLES = 5, 100_000
_TYPES: dict[str, Any] = {
    **{
        name: Amount | None for name, kind in get_type_hints(Sample).items() if kind == float | None
    },
    **dict.fromkeys(("gpu_busy", "gpu_peak", "encoder_busy", "decoder_busy"), _Percent | None),
    "time_s": Amount,
    "memory_mib_of_pods": Annotated[dict[str, Amount], Field(fail_fast=True)] | None,
    "clock_reasons": Annotated[list[str], Field(fail_fast=True)] | None,
}
_COLUMNS: dict[str, TypeAdapter[Any]] = {
    name: TypeAdapter(list[_TYPES.get(name, kind)])  # type: ignore[arg-type, misc]
    for name, kind in get_type_hints(Sample).items()
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Pod(_Strict):
    uid: str
    since_s: Amount


class _Gpu(_Strict):
    uuid: str
    memory_total_mib: Amount | None = None
    pods: list[_Pod] = Field(fail_fast=True)
    samples: list[list[Any]] = Field(fail_fast=True)


class _Report(_Strict):
    now_s: Amount
    columns: list[str] = Field(fail_fast=True)
    gpus: list[_Gpu] = Field(fail_fast=True, max_length=1024)


def parse(body: bytes) -> tuple[list[Gpu], float]:
    """Return a node's GPUs and the time by its clock. One bad value refuses the whole answer."""
    document = documents.load(body, "its answer")
    report = _Report.model_validate(document)
    if sum(len(gpu.samples) for gpu in report.gpus) > _MOST_SAMPLES:
        raise ValueError(f"its answer has over {_MOST_SAMPLES} samples")
    if any(len(row) != len(report.columns) for gpu in report.gpus for row in gpu.samples):
        raise ValueError("a sample does not have one value for each column")
    gpus = read_gpus(cast(SamplerReport, document))
    for gpu in gpus:
        for name, values in zip(Sample._fields, zip(*gpu.samples, strict=True), strict=False):
            try:
                _COLUMNS[name].validate_python(values)
            except ValidationError as error:
                raise ValueError(f"a sample's {name}: {error.errors()[0]['msg']}") from None
        # A sample from the future would stay fresh for ever.
        gpu.samples = [s for s in gpu.samples if s.time_s <= report.now_s + _CLOCK_SLACK_S]
    return gpus, report.now_s
