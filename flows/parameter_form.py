"""Make the form in Prefect's web UI show one simple input box for each of the flow's parameters.

For a parameter with a union type, the form would otherwise first ask the user which type to fill in.
"""

import inspect
from typing import Annotated, Any, TypeVar

from prefect import Flow
from pydantic import WithJsonSchema
from pydantic_core import MISSING

F = TypeVar("F", bound=Flow[..., Any])

# The form asks for a path. Only `audiotok.run` passes a dict.
RecipeParameter = Annotated[str | dict[str, Any], WithJsonSchema({"type": "string"})]
LimitParameter = Annotated[int | None, WithJsonSchema({"type": "integer"})]
ShardParameter = Annotated[str | None, WithJsonSchema({"type": "string"})]


def hide_none_defaults(flow: F) -> F:
    """Leave each default of None out of the parameter schema of the flow's deployments. Use this as a decorator.

    The parameters stay optional. Without this, Prefect's server refuses null for a number, which is what an empty box
    sends.
    """
    signature = inspect.signature(flow.fn)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.default is None:
            parameter = parameter.replace(default=MISSING)  # pydantic leaves this default out of the schema
        parameters.append(parameter)
    flow.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return flow
