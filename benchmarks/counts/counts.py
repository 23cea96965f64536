"""What is counted."""

import operator
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Counts:
    calls: int = 0
    """Operators that do work on the device, and fused kernels. One may launch several kernels."""
    kernels: int = 0
    host_waits: int = 0
    other_bytes: int = 0
    """Read and written outside large matmuls and attention."""
    large_flops: int = 0
    skinny_flops: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, _values(self), _values(other)))


_values = operator.attrgetter(*(field.name for field in fields(Counts)))
