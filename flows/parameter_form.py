"""Give each parameter one plain box in Prefect's form, which would otherwise first ask which type to fill in."""

import inspect
from typing import Annotated, Any, TypeVar

from prefect import Flow
from pydantic import WithJsonSchema
from pydantic_core import MISSING

F = TypeVar("F", bound=Flow[..., Any])

RecipeParameter = Annotated[
    str | dict[str, Any], WithJsonSchema({"type": "string"})
]  # only `audiotok.run` gives a dict
LimitParameter = Annotated[int | None, WithJsonSchema({"type": "integer"})]


def hide_none_defaults(flow: F) -> F:
    """Keep a default of None out of a deployment's schema. Only then does Prefect's server take null for a number."""
    signature = inspect.signature(flow.fn)
    parameters = [it.replace(default=MISSING) if it.default is None else it for it in signature.parameters.values()]
    flow.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return flow
