from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class OutOfPlace(CpuCommunicator):
    """As a GPU's communicator is, and as `vllm.all_reduce` promises."""

    sums = 0

    def all_reduce(self, input_):
        self.sums += 1
        return super().all_reduce(input_.clone())
