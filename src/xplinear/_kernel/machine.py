"""What this CPU is, as the kernel found it. Nothing in Python asks the system again."""

from typing import NamedTuple


class Machine(NamedTuple):
    """`csrc/runtime/machine.hpp` gives the fields' meanings. Without a kernel nothing is known."""

    vendor: str = "other"
    l1_bytes: int = 0
    l2_bytes: int = 0
    l3_bytes: int = 0
    is_virtual: bool = False
    multiplies_bfloat16: bool = False
    has_matrix_unit: bool = False

    def __str__(self) -> str:
        caches = enumerate((self.l1_bytes, self.l2_bytes, self.l3_bytes), 1)
        traits = {
            "virtual": self.is_virtual,
            "bfloat16 instructions": self.multiplies_bfloat16,
            "matrix unit": self.has_matrix_unit,
        }
        sizes = [f"L{level} {size >> 10} KiB" for level, size in caches if size]
        return ", ".join([f"vendor {self.vendor}", *sizes, *(t for t in traits if traits[t])])
