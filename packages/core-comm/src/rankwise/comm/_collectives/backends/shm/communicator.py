"""The `shm` communicator, which adds a fast path for the commonest call: in-place all-reduce."""

import torch
from torch import Tensor

from rankwise.comm import _native
from rankwise.comm._collectives.backends.shm.transport import ShmTransport
from rankwise.comm._collectives.calls import ALLREDUCE, ReduceOp
from rankwise.comm._collectives.checks import REDUCTIONS
from rankwise.comm._collectives.communicator import Work
from rankwise.comm._collectives.control.watch import INTERRUPTED
from rankwise.comm._collectives.managed import ManagedCommunicator

_STRIDED = torch.strided
_FORMS = {key: (code, key[0].itemsize) for key, code in REDUCTIONS.items()}


class ShmCommunicator(ManagedCommunicator):
    _transport: ShmTransport

    def allreduce(
        self,
        send_buf: Tensor,
        recv_buf: Tensor | None = None,
        op: ReduceOp = ReduceOp.SUM,
        *,
        async_op: bool = False,
    ) -> Work | None:
        # The same checks and native call as the general path, whose layers take as long as a small
        # all-reduce itself. Unusual or invalid arguments fall back to that path.
        form = None
        try:
            if not (
                recv_buf is None
                and not (async_op or self._executors.busy or self.watch.closed_reason)
                and type(send_buf) is Tensor
                and type(op) is ReduceOp
                and send_buf.is_cpu
                and send_buf.layout is _STRIDED
                and send_buf.is_contiguous()
                and not send_buf.is_neg()
                and (form := _FORMS.get((send_buf.dtype, op)))
            ):
                return super().allreduce(send_buf, recv_buf, op, async_op=async_op)
            group, address, (code, size) = self._transport.group, send_buf.data_ptr(), form
            if not _native.collective(
                group.native,
                group.on_wait,
                ALLREDUCE,
                send_buf.numel(),
                code,
                op,
                0,
                size,
                address,
                address,
                None,
            ):
                raise group.mismatch()
        except BaseException as error:
            if form or not isinstance(error, Exception):  # the general path handles its own errors
                self.watch.closed_reason = self.watch.closed_reason or INTERRUPTED
                self.watch.break_with(error)
            raise
        return None
