"""Ray's tensor types. The only module here that imports Ray; it is loaded when a column is first made."""

import pyarrow as pa
from ray.data import DataContext
from ray.data.extensions import ArrowTensorType, ArrowTensorTypeV2, ArrowVariableShapedTensorType


def fixed_type(element: pa.DataType, shape: tuple[int, ...]) -> pa.DataType:
    """The fixed-shape type that Ray itself would choose under the current DataContext."""
    context = DataContext.get_current()
    setting = getattr(context, "arrow_fixed_shape_tensor_format", None)  # since Ray 2.55
    chosen = setting.name if setting else "V2" if context.use_arrow_tensor_v2 else "V1"
    if chosen == "ARROW_NATIVE" and (pa.types.is_integer(element) or pa.types.is_floating(element)):
        return pa.fixed_shape_tensor(element, shape)
    return (ArrowTensorType if chosen == "V1" else ArrowTensorTypeV2)(shape, element)


def ragged_type(element: pa.DataType, ndim: int) -> pa.DataType:
    return ArrowVariableShapedTensorType(element, ndim)
