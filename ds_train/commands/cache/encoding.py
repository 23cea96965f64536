"""From a source's samples to the files of their mirror images."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ds_train.data.encoded import Cacher
from ds_train.data.records.images import is_image
from ds_train.data.samples import Visit
from ds_train.data.shards import OpenShard, Shard
from ds_train.data.sources.encoded import ORIGIN, TENSORS, Origin
from ds_train.errors import SkipSample, UserError
from ds_train.processes import end_with_parent

_SAMPLES_AT_ONCE = 16
Files = dict[str, bytes]


class _Read(NamedTuple):
    files: Files
    origin: Origin
    inputs: Any
    """None for a sample that cannot be used. It keeps its files, for training to find the same."""


class _Reader(Dataset[_Read | UserError]):
    def __init__(self, shard: Shard, cacher: Cacher) -> None:
        self._opened, self._cacher = OpenShard(shard), cacher

    def __getitem__(self, row: int) -> _Read | UserError:
        try:
            return self._read(self._opened.visit(row, source=0, turn=0, entropy=(row,)))
        except UserError as error:
            return error  # if raised here, the DataLoader would put a traceback in its message

    def _read(self, visit: Visit) -> _Read:
        index = self._opened.index
        sizes = {f: (m.width, m.height) for f, m in visit.members.items() if is_image(f)}
        problem, _ = index.problems.get(visit.row, ("", False))
        origin = Origin(visit.key, float(index.identities[visit.row]), problem, sizes)
        if problem:
            return _Read({}, origin, None)
        try:
            sample = visit.read()
        except SkipSample as reason:
            return _Read({}, origin._replace(problem=str(reason)), None)
        files = {field: sample.files[field] for field in visit.members}
        try:
            inputs = None if visit.problem else self._cacher.inputs(sample)
        except SkipSample:
            inputs = None
        if inputs is not None and not self._cacher.keeps_images(visit.settings):
            files = {field: content for field, content in files.items() if field not in sizes}
        return _Read(files, origin, inputs)


@dataclass(frozen=True)
class Encoder:
    cacher: Cacher
    fp32: bool
    workers: int

    def samples(self, shard: Shard, rows: Sequence[int]) -> Iterator[Files]:
        loader = DataLoader(
            _Reader(shard, self.cacher),
            batch_size=_SAMPLES_AT_ONCE,
            sampler=rows,
            collate_fn=list,
            num_workers=self.workers if len(rows) > _SAMPLES_AT_ONCE else 0,
            worker_init_fn=end_with_parent,
        )
        for batch in loader:
            for error in (each for each in batch if isinstance(each, UserError)):
                raise error
            with torch.no_grad():
                outputs = iter(
                    self.cacher.outputs([r.inputs for r in batch if r.inputs is not None])
                )
            for files, origin, inputs in batch:
                if inputs is not None:
                    files[TENSORS] = self._stored(origin.key, next(outputs))
                yield files | {ORIGIN: json.dumps(origin._asdict()).encode()}

    def _stored(self, key: str, tensors: Mapping[str, Tensor]) -> bytes:
        stored = {}
        for name, tensor in tensors.items():
            values = tensor.to("cpu", torch.float32, copy=True).contiguous()
            if not values.isfinite().all():
                raise UserError(
                    f"the encoders' output for {key} holds NaN or Inf. Check their weights, or set "
                    "train.precision=fp32."
                )
            half = torch.float16 if values.half().isfinite().all() else torch.bfloat16
            stored[name] = values if self.fp32 else values.to(half)
        return save(stored)
