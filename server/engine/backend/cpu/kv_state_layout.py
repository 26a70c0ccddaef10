"""The layout of a sequence state, as `llama_kv_cache::state_write` writes it for a single cache.

With flash attention a layer's V tensor is stored by cell, and without it transposed. llama.cpp
rejects a state in the other layout, so it is converted here.
"""

import struct

import llama_cpp
import numpy as np

_STATE_HEADER = struct.Struct("=8xII")  # Magic and sequence id, then stream count and cell count.
_CELL_METADATA_BYTES = 12  # A position and a list of one sequence id.
_TENSORS_HEADER = struct.Struct("=II8x")  # v_trans and layer count, then two rotations.
_ROW_HEADER = struct.Struct("=iQ")  # Type and bytes per cell.
_TRANSPOSED_HEADER = struct.Struct("=iII")  # Type, bytes per value and values per cell.
_VALUE_BYTES = 2


def is_v_transposed(state: bytearray) -> bool:
    num_cells = _STATE_HEADER.unpack_from(state)[1]
    offset = _STATE_HEADER.size + num_cells * _CELL_METADATA_BYTES
    return bool(_TENSORS_HEADER.unpack_from(state, offset)[0])


def transpose_values(state: bytearray) -> None:
    """Toggle the `v_trans` layout of `state` in place. Raise ValueError for other cache types."""
    try:
        end_offset = _transpose_layers(state)
    except (struct.error, ValueError):
        end_offset = None
    if end_offset != len(state):
        raise ValueError("not the state of a single f16 KV cache")


def _transpose_layers(state: bytearray) -> int | None:
    """Return the offset after the last layer, or None if the layout is not supported."""
    num_streams, num_cells = _STATE_HEADER.unpack_from(state)
    offset: int = _STATE_HEADER.size + num_cells * _CELL_METADATA_BYTES
    v_trans, num_layers = _TENSORS_HEADER.unpack_from(state, offset)
    if num_streams != 1 or v_trans > 1 or not num_layers:
        return None
    struct.pack_into("=I", state, offset, not v_trans)
    offset += _TENSORS_HEADER.size
    for _ in range(num_layers):
        offset += _ROW_HEADER.size + num_cells * _ROW_HEADER.unpack_from(state, offset)[1]
    for _ in range(num_layers):
        if v_trans:
            ggml_type, _, width = _TRANSPOSED_HEADER.unpack_from(state, offset)
            _ROW_HEADER.pack_into(state, offset, ggml_type, width * _VALUE_BYTES)
        else:
            ggml_type, cell_bytes = _ROW_HEADER.unpack_from(state, offset)
            width = cell_bytes // _VALUE_BYTES
            _TRANSPOSED_HEADER.pack_into(state, offset, ggml_type, _VALUE_BYTES, width)
        if ggml_type != llama_cpp.GGML_TYPE_F16:
            return None
        offset += _ROW_HEADER.size
        values = np.frombuffer(state, np.uint16, num_cells * width, offset)
        values[:] = values.reshape((width, num_cells) if v_trans else (num_cells, width)).T.ravel()
        offset += values.nbytes
    return offset
