"""Make a formula on `Lanes` a function that kernels call. Its annotations give numba the types."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from numba import extending, types
from numba.core import cgutils

from preprocessors.simd.lanes import F32, I8, Lanes, emitting, vector_of
from preprocessors.simd.memory import Array


class VectorType(types.Type):
    """To numba, a register of float32. It may hold the bits of other things."""


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, vector_of(F32))


VECTOR = VectorType("Vector")

Vector = Annotated[Lanes, VECTOR]
Int = Annotated[Lanes, types.int64]  # addresses too
Float = Annotated[Lanes, types.float32]
Bool = Annotated[Lanes, types.boolean]
Tag: TypeAlias = types.Type  # the kernel passes one of `TAGS`, and the formula gets its type


def intrinsic(formula: Callable[..., Any]) -> Any:
    """Arguments are converted to their `Annotated` type. Others keep theirs: a scalar, an `Array` or a tuple."""
    signature = inspect.signature(formula)
    hints = [parameter.annotation for parameter in signature.parameters.values()]

    def declare(_context: Any, *given: Any) -> Any:
        kinds = [_declared(hint, types.unliteral(kind)) for hint, kind in zip(hints, given, strict=True)]
        return _declared(signature.return_annotation, types.void)(*kinds), generate

    def generate(context: Any, builder: Any, call: Any, values: Any) -> Any:
        with emitting(builder):
            arguments = zip(hints, call.args, values, strict=True)
            result = formula(
                *(kind if hint is Tag else _wrap(context, builder, kind, x) for hint, kind, x in arguments)
            )
        if isinstance(result, list | tuple):
            return cgutils.pack_array(builder, [member.value for member in result])
        return None if result is None else result.value

    typing_context = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(declare)["__signature__"] = inspect.Signature([typing_context, *signature.parameters.values()])
    declare.__name__, declare.__doc__ = formula.__name__, formula.__doc__
    return extending.intrinsic(declare)


def element_of(tag: Tag) -> Any:
    """Of a source, which is uint8 or float32."""
    return I8 if tag == types.uint8 else F32


def _declared(hint: Any, otherwise: Any) -> Any:
    return getattr(hint, "__metadata__", [otherwise])[0]


def _wrap(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Tuple | types.UniTuple):
        members = zip(kind.types, cgutils.unpack_tuple(builder, value), strict=True)
        return [_wrap(context, builder, *member) for member in members]
    return Array(context, kind, value) if isinstance(kind, types.Array) else Lanes(value)
