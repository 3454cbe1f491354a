"""For platforms whose device's memory is the host's."""

from lockstep import _core
from lockstep._convert import arrays

CUDA, OTHER = 2, 12  # DLPack's numbers.


def pretend_tensors_are_on(kind, index, monkeypatch):
    def view(tensor):
        dtype = str(tensor.dtype).removeprefix("torch.")
        layout = list(tensor.shape), tensor.stride()
        return _core.Tensor.on_device(tensor, tensor.data_ptr(), dtype, *layout, (kind, index))

    monkeypatch.setattr(arrays, "_view_of_torch", view)
