"""Records what a piece of work asks of the device, and plays it back as a CUDA graph would."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_ALLOCATIONS = "empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh"


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    """Operations and kernel launches, with the very tensors and numbers that they had. It refuses a read-back."""

    def __init__(self):
        super().__init__()
        self.entries, self._made = [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags, f"{operation} reads a value back"
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), "CompositeImplicitAutograd"):
            with self:
                return operation.decompose(*args, **(kwargs or {}))
        result = operation(*args, **(kwargs or {}))
        for tensor in () if operation.is_view or operation._schema.is_mutable else _tensors(result):
            self._made.setdefault(tensor.untyped_storage().data_ptr(), (len(self._made), tensor))
        if not operation.is_view and operation.overloadpacket.__name__ not in _ALLOCATIONS:
            self.entries.append((str(operation), operation, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def recording(self):
        from triton.runtime.jit import KernelInterface

        from kvboost_triton.kernels.launch import Launch

        launcher = KernelInterface.__getitem__

        def noted(kernel, grid):
            def launch(*args, **kwargs):
                self.entries.append((f"{kernel.fn.__name__}{grid}", launcher(kernel, grid), args, kwargs, None))
                with _disable_current_modes():
                    launcher(kernel, grid)(*args, **kwargs)

            return launch

        with (
            mock.patch.object(KernelInterface, "__getitem__", noted),
            mock.patch.object(Launch, "__call__", Launch.through_triton),
            self,
        ):
            yield self

    def play(self):
        for _, work, args, kwargs, result in self.entries:
            for target, source in zip(_tensors(result), _tensors(work(*args, **kwargs)), strict=True):
                target.copy_(source)

    def outline(self):
        """Each entry, with a tensor named by its address if it was there before, and else by when it was made."""

        def name(leaf):
            if not isinstance(leaf, torch.Tensor):
                return repr(leaf)
            address = leaf.untyped_storage().data_ptr()
            made = self._made.get(address, (address,))[0] if leaf.numel() else None
            return made, leaf.storage_offset(), leaf.shape, leaf.stride()

        return [(title, list(map(name, tree_leaves((args, kwargs))))) for title, _, args, kwargs, _ in self.entries]


class Recorder:
    """Stands in for the device's."""

    def __init__(self, device):
        pass

    def capture(self, work):
        with Tape().recording() as tape:
            work()
        return tape.play
