"""Small stand-ins for other libraries' arrays, in the memory of the stand-in driver."""

from types import SimpleNamespace

import numpy as np

from vyre_py.runtime.arrays import dlpack


class Stored:
    """A copy of a host array on the stand-in GPU. Slices share its memory."""

    def __init__(self, gpu, host, ordinal=0):
        self.gpu, self.ordinal = gpu, ordinal
        self.base = gpu.allocate(max(host.nbytes, 1), ordinal)
        self.whole = self.view = gpu.bytes_at(self.base, host.nbytes).view(host.dtype).reshape(host.shape)
        self.view[...] = host

    def __getitem__(self, index):
        part = object.__new__(type(self))
        part.__dict__.update(self.__dict__, view=self.view[index])
        return part

    @property
    def address(self):
        return self.base + self.view.ctypes.data - self.whole.ctypes.data

    def fill_on(self, stream, value):
        self.gpu.streams[stream].put(lambda: self.view.fill(value))

    def read(self):
        self.gpu.drain()
        return self.view.tolist()


def torch_module():
    """Set `current` to choose the current stream."""
    torch = SimpleNamespace(current=0)
    for name in ("float32", "float64", "int32", "uint8", "bfloat16"):
        setattr(torch, name, f"torch.{name}")

    class Tensor(Stored):
        is_cuda, is_cpu, negated = True, False, False
        _version = 0
        dtype = property(lambda self: getattr(torch, str(self.view.dtype)))
        device = property(lambda self: f"cuda:{self.ordinal}")
        shape = property(lambda self: self.view.shape)

        def stride(self):
            return tuple(step // self.view.itemsize for step in self.view.strides)

        def get_device(self):
            return self.ordinal

        def is_contiguous(self):
            return self.view.flags.c_contiguous

        def is_neg(self):
            return self.negated

        is_conj = is_neg

        def data_ptr(self):
            return self.address

        def numel(self):
            return self.view.size

        def element_size(self):
            return self.view.itemsize

        def detach(self):
            return self[...]

    torch.Tensor = torch.make = Tensor
    torch.nn = SimpleNamespace(Parameter=type("Parameter", (Tensor,), {}))

    def increment_version(tensors):
        for tensor in tensors:
            tensor._version += 1

    torch._C = SimpleNamespace(
        _cuda_getCurrentRawStream=lambda ordinal: torch.current,
        _increment_version=increment_version,
        _len_torch_dispatch_stack=lambda: 0,
    )
    torch.compiler = SimpleNamespace(is_dynamo_compiling=lambda: False, disable=lambda function: function)
    return torch


def cupy_module():
    cupy = SimpleNamespace(current=0)

    class ndarray(Stored):
        data = property(lambda self: SimpleNamespace(ptr=self.address))
        device = property(lambda self: SimpleNamespace(id=self.ordinal))

        def __getattr__(self, name):
            if name in ("dtype", "size", "nbytes", "flags", "shape", "strides"):
                return getattr(self.view, name)
            raise AttributeError(name)

    cupy.ndarray = cupy.make = ndarray
    cupy.cuda = SimpleNamespace(get_current_stream=lambda ordinal: SimpleNamespace(ptr=cupy.current))
    return cupy


class InterfaceArray(Stored):
    stream, read_only, mask = None, False, None

    @property
    def __cuda_array_interface__(self):
        own = {"data": (self.address, self.read_only), "stream": self.stream, "mask": self.mask}
        return self.view.__array_interface__ | own


class DlpackArray(Stored):
    asked_stream = None

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream):
        self.asked_stream = stream
        capsule = self.view.__dlpack__()
        dlpack._open(capsule)[0].data = self.address
        return capsule


class HostDlpack:
    """NumPy's own capsules, with nothing else to go by."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def floats(*values):
    return np.array(values, np.float32)
