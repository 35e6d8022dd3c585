"""What earlier releases stored, as today's format."""

from typing import Any

#: Format 1 named each class by its module too. Since then a class has one name, wherever it lives.
FORMAT_1_MODULES = "opnet.model."
RENAMED_CLASSES = {"Axis": "CubicAxis", "Basis": "BasisNetwork"}
FORMAT_1_SOAP, SOAP = "opnet.training.soap.Soap", "opnet.fit.soap.Soap"


def settings(config: dict[str, Any]) -> dict[str, Any]:
    optimizer = config.get("optimizer")
    if isinstance(optimizer, dict) and optimizer.get("_target_") == FORMAT_1_SOAP:
        return config | {"optimizer": optimizer | {"_target_": SOAP}}
    return config


def checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    if content["format"] > 1:
        return content
    content = _with_stable_names(content)
    content["coverage"] = content.pop("guard")
    plan, training = content["plan"], content["training"]
    if plan["recipe"] and plan["recipe"]["optimizer"] == FORMAT_1_SOAP:
        plan["recipe"]["optimizer"] = SOAP
    model = plan["decisions"].get("model", ["network"])[0]
    history = {key: plan.pop(key) for key in ("solver_seconds", "validation")}
    content["history"] = history = history | {"candidates": {}, "route": model}
    del plan["constants"]
    if constants := training.pop("constants", None):
        history["fitted"] = {name: {"coefficients": [value]} for name, value in constants.items()}
        _drop_last_weights(training.get("optimizer", {}), len(constants))
    if rival := training.pop("rival", None):
        decisions = plan["decisions"] | {"model.branch": [rival["name"], "the best on the validation cases"]}
        training["baseline"] = content | {
            "operator": rival["operator"],
            "dtype": rival["dtype"],
            "weights": {},
            "plan": plan | {"recipe": None, "decisions": decisions},
            "training": {},
            "history": history | {"validation": rival["error"]},
        }
    return content


def _drop_last_weights(optimizer: dict[str, Any], count: int) -> None:
    """Format 1 trained the unknown constants too, as the last weights. They now keep their values."""
    for group in optimizer.get("param_groups", [])[-1:]:
        for number in group["params"][-count:]:
            optimizer["state"].pop(number, None)
        del group["params"][-count:]
    for key in {"means", "squares", "covariances", "bases"} & set(optimizer):
        del optimizer[key][-count:]


def _with_stable_names(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_stable_names(item) for item in value]
    if not isinstance(value, dict):
        return value
    renamed = {key: _with_stable_names(item) for key, item in value.items()}
    if str(value.get("_part")).startswith(FORMAT_1_MODULES):
        name = value["_part"].partition(":")[2]
        renamed["_part"] = RENAMED_CLASSES.get(name, name)
    return renamed
