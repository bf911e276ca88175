"""What Hopper needs to know of a kernel: its tensor maps and its clusters."""

from llvmlite import ir

from ..codegen.define import Plan, Value, device_function
from ..codegen.models import WIDEST_ACCESS
from ..codegen.softfloat import I8, I32, I64
from ..compat import DataModelManager, models, register_model, types
from ..compat.assembly import capability_of
from ..compat.extensions import when_marked_as_kernel

DESCRIPTOR_BYTES, DESCRIPTOR_ALIGNMENT = 128, 64
_POINTER = ir.LiteralStructType([ir.ArrayType(I8, DESCRIPTOR_BYTES)]).as_pointer()


class Descriptor(types.Type):
    """The type of a CUtensorMap parameter, whose boxes are `rows` high and one panel wide.

    If it `rounds`, loads round float32 to TF32, which the tensor cores would cut off instead.
    If it `is_clipped`, a box has no more rows than the array, and a load leaves the tile's other
    rows as they were.
    """

    def __init__(self, rows: int, rounds: bool = False, is_clipped: bool = False) -> None:
        self.rows, self.rounds, self.is_clipped = rows, rounds, is_clipped
        super().__init__(f"descriptor({'up to ' * is_clipped}{rows} rows{', to TF32' * rounds})")


@register_model(Descriptor)
class DescriptorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, descriptor: Descriptor) -> None:
        super().__init__(manager, descriptor, _POINTER)


@device_function
def descriptor_address(descriptor: Descriptor) -> Plan:
    return Plan(types.uint64, lambda value: value.builder.ptrtoint(value.llvm, I64))


@device_function
def with_whole_units(array: types.Array) -> Plan:
    """Return the array with its rows lengthened to a multiple of 16 bytes, as TMA stores do."""

    def emit(array: Value) -> ir.Value:
        builder, last = array.builder, array.type.ndim - 1
        fields = array.context.make_array(array.type)(array.context, builder, array.llvm)
        spare = builder.sub(builder.udiv(I64(WIDEST_ACCESS), fields.itemsize), I64(1))
        length = builder.add(builder.extract_value(fields.shape, last), spare)
        fields.shape = builder.insert_value(
            fields.shape, builder.and_(length, builder.not_(spare)), last
        )
        return fields._getvalue()

    return Plan(array, emit)


def _annotate(kernel: ir.Function, name: str, value: ir.Value) -> None:
    module = kernel.module
    module.add_named_metadata("nvvm.annotations", module.add_metadata([kernel, name, value]))


@when_marked_as_kernel
def _add_notes(kernel: ir.Function) -> None:
    places = [place for place, arg in enumerate(kernel.args) if arg.type is _POINTER]
    if places:  # Each is __grid_constant__, since TMA reads the parameter itself.
        # Before sm_100 NVVM reads only `byval` with no type, and from then on only with one.
        is_typed = tuple(capability_of(kernel)) >= (10, 0)
        words = ["byval" + f"({_POINTER.pointee})" * is_typed, f"align {DESCRIPTOR_ALIGNMENT}"]
        for place in places:
            kernel.args[place].attributes._to_list = lambda _: words
        _annotate(kernel, "grid_constant", kernel.module.add_metadata([I32(p + 1) for p in places]))
    if blocks := getattr(kernel, "cluster_blocks", 0):
        for axis, extent in zip("xyz", (blocks, 1, 1), strict=True):
            _annotate(kernel, f"cluster_dim_{axis}", I32(extent))


def note_cluster(site: Value, blocks: int) -> None:
    """Give the kernel clusters of `blocks` blocks. This has no effect in a device function."""
    site.builder.function.cluster_blocks = blocks
