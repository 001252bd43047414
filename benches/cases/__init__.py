"""To add a case, write a function that yields figures and list it in its file's CASES. Its docstring is its caption."""

from collections.abc import Callable, Iterator, Mapping

from rig import Rig
from servers import Origin
from tables import Figure

from . import core, intercept, memory, scale, soak, spool, traffic

Case = Callable[[Rig, Origin], Iterator[Figure]]

CASES: Mapping[str, Case] = {
    case.__name__.rstrip("_").replace("_", "-"): case
    for case in (*core.CASES, *traffic.CASES, *memory.CASES, *scale.CASES, *spool.CASES, *intercept.CASES, soak.soak)
}
USUAL = [name for name in CASES if name != "soak"]
