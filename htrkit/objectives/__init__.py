"""The self-supervised objectives: those in `OBJECTIVES`, and a user's own, named as `module:Class`."""

from dataclasses import is_dataclass

from htrkit.core.errors import UserError, require_choice
from htrkit.core.plugins import import_object
from htrkit.objectives import ijepa, mae, moco, siglip, simmim, vjepa2
from htrkit.objectives.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "mae": mae.MAE,
    "simmim": simmim.SimMIM,
    "ijepa": ijepa.IJEPA,
    "vjepa2": vjepa2.VJEPA2,
    "siglip": siglip.SigLIP,
    "moco": moco.MoCo,
}


def resolve_objective(method: str) -> type[Objective]:
    """Return the class of `method`, which is a key of `OBJECTIVES` or `module:Class`."""
    if ":" not in method:
        require_choice("method", method, [*OBJECTIVES, "module:Class"])
        return OBJECTIVES[method]
    objective_class = import_object(method)
    if not (isinstance(objective_class, type) and issubclass(objective_class, Objective)):
        raise UserError(f"{method}: is not a subclass of htrkit.objectives.objective.Objective; derive it from that")
    if not is_dataclass(getattr(objective_class, "Settings", None)):
        raise UserError(f"{method}: has no nested dataclass Settings; define one, which may be empty")
    return objective_class
