"""Simulates CUDA on a machine without it, so that the GPU code runs unchanged and computes real values.

A tensor "on a GPU" is a CPU tensor whose storage is tagged with a device. Like CUDA, the simulation rejects
mixed devices and reports each host synchronization. Its graphs replay recorded calls on the recorded
tensors, and Triton's interpreter runs the kernels. It doesn't model speed, streams or races.
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import accelerate
import torch
import transformers.models.llama.modeling_llama  # noqa: F401 (its import queries CUDA)
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils import _device as default_device
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM
from transformers.integrations.accelerate import _get_device_map, expand_device_map
from triton.runtime import interpreter

from tests.gpu.interpreter_patches import speed_up_interpreter

CPU = torch.device("cpu")
H100 = SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120)
# Their results, or the sizes of those, are values on the device.
SYNCHRONIZING_FUNCTIONS = {
    *("__bool__", "__float__", "__index__", "__int__", "item", "tolist", "equal", "allclose", "multinomial"),
    *("argwhere", "bincount", "masked_select", "nonzero", "one_hot", "unique", "unique_consecutive"),
}
UPLOADING_FUNCTIONS = {"as_tensor", "new_tensor", "tensor"}
DEVICE_PROPERTIES = {
    "device": lambda device: device,
    "is_cpu": lambda device: device == CPU,
    "is_cuda": lambda device: device != CPU,
}


def get_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "simulated_device", tensor.device)


def set_device(tensor, device):
    tensor.untyped_storage().simulated_device = device
    return tensor


def find_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def compute_integer_histogram(values, **options):
    return torch.histc(values.float(), **options).to(values.dtype)


class Graph(list):
    def replay(self):
        with torch._C.DisableTorchFunction():
            for call, recorded in self:
                for target, result in zip(find_tensors(recorded), find_tensors(call()), strict=True):
                    if target.data_ptr() != result.data_ptr():
                        target.copy_(result)


class Simulation(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current_index, self.sync_debug_mode, self.capturing, self.downloads = 0, 0, None, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if func is torch.device and isinstance(args[0], int):
            return self.resolve_device(args[0])
        if name in DEVICE_PROPERTIES and func is not torch.device:
            return DEVICE_PROPERTIES[name](get_device(args[0]))
        if name in ("to", "cpu"):
            return self.move_tensor(*args, **kwargs) if name == "to" else self.move_tensor(args[0], CPU)
        if name == "pin_memory":
            return args[0].clone()

        if func in default_device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = default_device.CURRENT_DEVICE

        tensors = find_tensors(args, kwargs)
        is_pending = any(tensor is download for tensor in tensors for download in self.downloads)
        assert not is_pending, "A tensor was read before its download had completed."
        devices = {get_device(tensor) for tensor in tensors if tensor.dim() or get_device(tensor) != CPU}
        if name in ("__getitem__", "__setitem__") and (device := get_device(args[0])) != CPU:
            self.check_indexing(*args)
            devices -= {CPU}
        if len(devices) > 1 and name != "_has_compatible_shallow_copy_type":
            raise RuntimeError(
                f"Expected all tensors of {name} to be on the same device, but found {devices}."
            )
        device = next(iter(devices), CPU)
        if (
            kwargs.get("device") is not None
            and (device := self.resolve_device(kwargs["device"])).type == "cuda"
        ):
            kwargs["device"] = CPU
        if device.type != "cuda":
            return func(*args, **kwargs)

        if name == "numpy" and kwargs.get("force"):
            return self.move_tensor(args[0], CPU).numpy()
        if name == "numpy":
            raise TypeError("Can't convert a CUDA tensor to numpy.")
        if name in SYNCHRONIZING_FUNCTIONS | UPLOADING_FUNCTIONS or (name == "where" and len(args) == 1):
            self.synchronize()
        if name == "histc":  # Only CUDA counts integers.
            func = compute_integer_histogram
        result = func(*args, **kwargs)
        for tensor in find_tensors(result):
            set_device(tensor, device)
        if self.capturing is not None:
            self.capturing.append((partial(func, *args, **kwargs), result))
        return result

    def resolve_device(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self.current_index) if device == torch.device("cuda") else device

    def check_indexing(self, tensor, indices, value=None):
        """A list or a number must be uploaded first, and a mask or a scalar index must be read."""
        for index in indices if isinstance(indices, tuple) else [indices]:
            is_tensor = isinstance(index, torch.Tensor)
            is_uploaded = isinstance(index, list) or (is_tensor and index.dim() and get_device(index) == CPU)
            is_read = (
                is_tensor and get_device(index) != CPU and (index.dtype == torch.bool or not index.dim())
            )
            if is_uploaded or is_read or (is_tensor and isinstance(value, int | float)):
                self.synchronize()

    def move_tensor(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = (get_device(args[0]), args[0].dtype, *args[1:])
        if args and isinstance(args[0], int):
            args = (self.resolve_device(args[0]), *args[1:])
        target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        source = get_device(tensor)
        target = source if target is None else self.resolve_device(target)
        call = partial(tensor.to, dtype=dtype or tensor.dtype, copy=copy or target != source)
        result = set_device(call(), target)
        if target != source and CPU in (source, target):
            if not non_blocking:
                self.synchronize()
            elif target == CPU:
                self.downloads.append(result)
        if self.capturing is not None:
            self.capturing.append((call, result))
        return result

    def synchronize(self):
        if self.capturing is not None or self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=3)
        self.downloads.clear()

    def launch(self, run, kernel, *args, **options):
        assert {get_device(tensor) for tensor in find_tensors(args)} == {self.resolve_device("cuda")}
        if self.capturing is not None:
            return self.capturing.append((partial(run, kernel, *args, **options), None))
        with torch._C.DisableTorchFunction():
            return run(kernel, *args, **options)

    def load_model(self, from_pretrained, *args, device_map=None, max_memory=None, **options):
        """Loads on the CPU, and then places the weights as transformers would have."""
        with _pop_mode_temporarily():
            loaded = from_pretrained(*args, **options)
            if device_map in (None, CPU):
                return loaded
            model = loaded[0]
            placement = _get_device_map(
                model, device_map if max_memory else {"": device_map}, max_memory, None
            )
            weights = dict([*model.named_parameters(), *model.named_buffers()])
            for name, device in expand_device_map(placement, list(weights)).items():
                weights[name].data = set_device(
                    weights[name].clone(), CPU if device == "disk" else self.resolve_device(device)
                )
        if len(set(placement.values())) > 1 and "disk" not in placement.values():
            accelerate.dispatch_model(model, placement)
        return loaded

    @contextmanager
    def activate(self):
        stream = SimpleNamespace(synchronize=self.synchronize, wait_stream=lambda other: None)
        stream.record_event = lambda: SimpleNamespace(synchronize=self.downloads.clear)
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_properties": lambda device=None: H100,
            "get_device_capability": lambda device=None: (8, 9),
            "mem_get_info": lambda device: (79 * 2**30, 80 * 2**30),
            "device": lambda device: patch.object(self, "current_index", self.resolve_device(device).index),
            "device_of": lambda tensor: patch.object(self, "current_index", get_device(tensor).index),
            "synchronize": self.synchronize,
            "Stream": lambda: stream,
            "current_stream": lambda device=None: stream,
            "stream": nullcontext,
            "CUDAGraph": Graph,
            "graph_pool_handle": tuple,
            "graph": lambda graph, pool, stream, capture_error_mode: patch.object(self, "capturing", graph),
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": partial(setattr, self, "sync_debug_mode"),
        }
        run = interpreter.InterpretedFunction.run

        def launch(*args, **options):
            return self.launch(run, *args, **options)

        load_model = partial(self.load_model, AutoModelForCausalLM.from_pretrained)
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(torch.cuda, **cuda))
            stack.enter_context(patch.object(interpreter.InterpretedFunction, "run", launch))
            stack.enter_context(speed_up_interpreter())
            stack.enter_context(patch.object(AutoModelForCausalLM, "from_pretrained", load_model))
            # The interpreter's time is proportional to the number of programs.
            stack.enter_context(patch("sharpserve.engine.backends.cuda.metadata.DECODE_PROGRAMS", 8))
            stack.enter_context(patch("gc.collect"))  # It is slow, and there is no device memory to free.
            yield stack.enter_context(self)
