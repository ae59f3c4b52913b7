"""What launches need to know of the GPU. In the interpreter, it passes for an H100."""

from functools import cache
from typing import NamedTuple

import triton


class Card(NamedTuple):
    capability: int  # 80 is Ampere, 90 Hopper
    multiprocessors: int
    shared_bytes: int  # the most for one program


@cache
def card() -> Card:
    if triton.knobs.runtime.interpret:
        return Card(90, 132, 227 * 1024)
    driver = triton.runtime.driver.active
    about = driver.utils.get_device_properties(driver.get_current_device())
    capability = driver.get_current_target().arch
    return Card(capability, about["multiprocessor_count"], about["max_shared_mem"])
