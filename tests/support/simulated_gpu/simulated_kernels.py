"""Each CUDA kernel of torch, computed by the CPU's on the same memory, under CUDA's rules."""

import os
import threading
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")
one_draw_at_a_time = threading.RLock()  # DataParallel's threads share the CPU's generator

# These launch no kernel, or have a special one below.
NATIVE = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "_efficientzerotensor"}
NATIVE |= {
    "copy_",
    "record_stream",
    "is_pinned",
    "_pin_memory",
    "_local_scalar_dense",
    "_fused_sdp_choice",
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
MAY_MIX_DEVICES = INDEXING | {"copy_", "_foreach_copy_"}
# A GPU must be waited for to know their result, or its size.
WAITING = {"nonzero", "bincount", "masked_select", "unique_consecutive", "_unique2", "equal"}


def install():
    with warnings.catch_warnings(action="ignore"):  # each says that it replaces a kernel
        for operation, has_cpu_kernel in list_operations():
            replace(operation, Kernel(operation) if has_cpu_kernel else partial(refuse, operation))
        replace_special_kernels()
    torch.backends.cudnn.enabled = False
    torch.cuda._device_count_nvml = count_gpus
    replace_nccl()


def count_gpus():
    return len(list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))))


def replace(operation, function, key="CUDA", **options):
    library.impl(operation, function, key, allow_override=True, **options)


def list_operations():
    """Those that have a CUDA kernel, and whether each has one for the CPU."""
    yield aten.convolution.default, True  # which would look for cuDNN
    yield aten.convolution_backward.default, True
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        on_gpu = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if namespace != "aten" or name in NATIVE or not on_gpu:
            continue
        operation = getattr(getattr(aten, name), overload or "default")
        on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(full_name, "CPU")
        if not operation.is_view:
            yield operation, on_cpu


def refuse(operation, *args, **kwargs):
    raise NotImplementedError(f"the simulated GPU has no {operation}, as the CPU has none")


class Kernel:
    def __init__(self, operation, compute=None):
        self.name, self.compute = operation.overloadpacket.__name__, compute or operation
        self.is_random = torch.Tag.nondeterministic_seeded in operation.tags
        self.is_optimizer = self.name.startswith("_fused_") and self.name.endswith("_")

    def __call__(self, *args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        named = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None) or named[0]
        self.check_devices(tensors, gpu)
        if self.is_optimizer:
            check_layouts(args)
        if self.waits(tensors):
            torch.cuda.current_stream(gpu).synchronize()

        originals = {}

        def to_host(value):
            view = on_host(value)
            originals[id(view)] = value
            return view

        def to_gpu(result):
            own = originals.get(id(result))  # an operation in place gives its argument back
            if own is not None and own.shape == result.shape:
                return own
            own = torch.empty_like(result, device=gpu) if own is None else own.resize_(result.shape)
            on_host(own).copy_(result)
            return own

        host_args, host_kwargs = tree_map(to_host, (args, kwargs))
        compute = partial(draw, gpu, self.compute) if self.is_random else self.compute
        return tree_map_only(torch.Tensor, to_gpu, compute(*host_args, **host_kwargs))

    def check_devices(self, tensors, gpu):
        for tensor in tensors if self.name not in MAY_MIX_DEVICES else ():
            is_number = tensor.is_cpu and not tensor.ndim and not self.is_optimizer
            if tensor.device != gpu and not is_number:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.name} got {gpu} "
                    f"and {tensor.device}"
                )

    def waits(self, tensors):
        if self.name in INDEXING:
            return any(t.dtype == torch.bool or t.is_cpu for t in tensors[1:] if t.ndim)
        return self.name in WAITING


def on_host(value):
    """A CPU tensor on a GPU tensor's very memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (torch.is_tensor(value) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
    storage = value.untyped_storage()
    assert storage.nbytes(), "a kernel got a tensor whose memory was freed"
    pointer, cpu = storage.data_ptr(), torch.device("cpu")
    storage = torch._C._construct_storage_from_data_pointer(pointer, cpu, storage.nbytes())
    view = torch.empty(0, dtype=value.dtype, device=cpu)
    return view.set_(storage, value.storage_offset(), value.shape, value.stride())


def check_layouts(args):
    """CUDA's fused optimizers do, and the CPU's do not."""

    def layout(tensor):
        strides = [tensor.stride(axis) for axis in range(tensor.ndim) if tensor.size(axis) > 1]
        return tensor.dtype, *strides

    lists = [each for each in args[:4] if isinstance(each, list) and each]
    for tensors in zip(*lists, strict=True):
        layouts = {layout(tensor) for tensor in tensors if tensor.numel()}
        assert len(layouts) <= 1, f"weights, gradients and state differ in layout: {layouts}"


def draw(gpu, compute, *args, generator=None, **kwargs):
    """By the GPU's generator. As on a real one, it moves alike for a small tensor of any size."""
    generator = generator or torch.cuda.default_generators[gpu.index]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    with one_draw_at_a_time, torch.random.fork_rng(devices=[]):
        offset = generator.get_offset()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
        generator.set_offset(offset + 4)
        return compute(*args, **kwargs)


# ---- Where the CPU's kernel is not enough ----


def replace_special_kernels():
    for operation, compute in [
        (aten._softmax.default, partial(widening, torch.softmax)),
        (aten._log_softmax.default, partial(widening, torch.log_softmax)),
        (aten.histc.default, histogram_of_any_type),
        (aten.mm.dtype, wide_product),
        (aten.addmm.dtype_out, add_wide_product),
    ]:
        replace(operation, Kernel(operation, compute))
    for key in ("AutogradCUDA", "CUDA"):
        replace("scaled_dot_product_attention", attention, key)
        replace("rms_norm", rms_norm, key)

    through_runtime = torch.library.get_kernel("aten::copy_", "CUDA")
    within_gpus = Kernel(aten.copy_.default)

    def copy(keys, target, source, non_blocking=False):
        if target.is_cuda and source.is_cuda:
            return within_gpus(target, source)
        return through_runtime.call_boxed(keys, target, source, non_blocking)

    replace("copy_", copy, with_keyset=True)


def widening(softmax, values, dim, half_to_float):
    return softmax(values.float() if half_to_float else values, dim)


def histogram_of_any_type(values, *arguments):
    return torch.histc(values.float(), *arguments).to(values.dtype)


def wide_product(first, second, dtype):
    return first.to(dtype) @ second.to(dtype)


def add_wide_product(total, first, second, dtype, **options):
    return torch.addmm(total.to(dtype), first.to(dtype), second.to(dtype), **options)


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        zeros = torch.zeros_like(attn_mask, dtype=query.dtype)
        attn_mask = zeros.masked_fill(~attn_mask, -torch.inf)
    plain = aten._scaled_dot_product_attention_math
    return plain(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def rms_norm(values, shape, weight=None, eps=None):
    wide = values.float()
    mean_square = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    normed = wide * (mean_square + (eps or torch.finfo(wide.dtype).eps)).rsqrt()
    return (normed if weight is None else normed * weight).to(values.dtype)


def replace_nccl():
    init_process_group = dist.init_process_group

    def init_with_gloo(backend, **options):
        init_process_group(backend.replace("nccl", "gloo"), **options)

    def broadcast(tensors, gpus, buffer_size):
        return [[tensor.to(gpu) for tensor in tensors] for gpu in gpus]

    dist.init_process_group = init_with_gloo
    torch.cuda.nccl.is_available = lambda tensors: False  # for DataParallel
    torch._C._broadcast_coalesced = broadcast
