"""What `fastoffload run` takes over from `accelerate launch`."""

from accelerate.utils import check_cuda_p2p_ib_support


def has_peer_access() -> bool:
    return bool(check_cuda_p2p_ib_support())
