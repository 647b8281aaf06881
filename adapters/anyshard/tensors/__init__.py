"""Tensors that have their plain shape and meaning on every rank, while each rank stores one range."""

from anyshard.tensors import dispatch, protocols, tensor
from anyshard.versions.transforms import outside_compiler

# The class needs these functions, and they need the class. So they are joined here, before any file is used.
tensor.implement(
    tensor.Implementation(
        run_function=dispatch.run_function,
        run_operator=outside_compiler(dispatch.run_operator),
        alias=protocols.alias,
        assign_data=protocols.assign_data,
        assign_gradient=protocols.assign_gradient,
        pickled=protocols.pickled,
        copied=protocols.copied,
        shown=protocols.shown,
    )
)
