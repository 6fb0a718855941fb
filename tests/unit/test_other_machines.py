"""Machines unlike this one: two sockets, WSL2, other launchers, namespaces and networks."""

import ctypes
import os
import socket
import tempfile
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers

import fastoffload
from fastoffload import _native
from fastoffload._load.launchers import local_rank_count
from fastoffload._ranks import network
from fastoffload._ranks.descriptors import from_local_rank
from fastoffload._ranks.transport import Transport, _check_cards_differ, connect_gpus, exercise
from fastoffload._ranks.world import Ranks
from fastoffload._system import attention, pinning
from fastoffload._system.cpus import worker_count
from fastoffload._system.numa import Nodes
from support import CPU, Net, arguments, batches, logged, tiny_gpt2, token_dataset, train
from support.launch import launch
from support.ranks import offload

MIB = 1 << 20


class Node(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_int),
        ("free_nbytes", ctypes.c_uint64),
        ("cpus", ctypes.c_uint64 * 32),
        ("distance", ctypes.c_uint8 * 64),
    )


def two_sockets(free_nbytes, detect=_native.detect_topology):
    """This machine's topology, with a twin of its first node."""
    topology = detect()
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(
        topology, b"fastoffload.Topology"
    )
    ctypes.c_uint.from_address(address).value = 2
    nodes = (Node * 2).from_address(address + 8)
    nodes[1] = nodes[0]
    for index, node in enumerate(nodes):
        node.id, node.free_nbytes = index, free_nbytes
    return topology


@pytest.mark.filterwarnings("ignore:.*NUMA")
def test_state_is_spread_over_two_sockets_and_the_rest_stays_by_the_gpu(monkeypatch):
    placed = Counter()
    create = _native.create_pool

    def create_pool(nbytes, node, *rest):
        placed[node] += nbytes
        return create(nbytes, node, *rest)

    monkeypatch.setattr(_native, "detect_topology", lambda: two_sockets(1 << 40))
    monkeypatch.setattr(_native, "device_node", lambda _: 0)
    monkeypatch.setattr(_native, "create_pool", create_pool)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(8)))
    config = fastoffload.Config(verbose=False, threads=2, gpu_memory="4MiB")
    fastoffload.prepare(model, torch.optim.AdamW(model.parameters()), config, device="cpu")
    assert placed[1] == 4 * 2 * MIB  # Both moments of half of the tensors.
    assert placed[0] > placed[1]


@pytest.mark.filterwarnings("ignore:.*NUMA")
def test_ranks_do_not_each_count_on_all_of_a_nodes_memory():
    topology = two_sockets(100 * MIB)
    nodes = Nodes(topology, _native.create_workers(topology, 2), rank_count=2)
    assert nodes.take(0, 40 * MIB, is_shared=True) == 0
    assert [nodes.take(0, 15 * MIB, is_shared=False) for _ in range(3)] == [0, 0, 1]


@pytest.fixture
def wsl(monkeypatch):
    """A driver that pins `limit` bytes in all."""
    driver = SimpleNamespace(limit=0, pinned={}, refusals=0, size_of=lambda pool: MIB)

    def pin_pool(pool):
        if sum(driver.pinned.values()) + driver.size_of(pool) > driver.limit:
            driver.refusals += 1
            return 0
        return driver.pinned.setdefault(pool, driver.size_of(pool))

    monkeypatch.setattr(_native, "pin_pool", pin_pool)
    monkeypatch.setattr(_native, "unpin_pool", driver.pinned.pop)
    monkeypatch.setattr(pinning.Pinner, "any_refused", False)
    monkeypatch.setattr("fastoffload.errors._reported", set())
    return driver


@pytest.mark.parametrize(("is_running", "left"), [(False, 7), (True, 10)])
def test_a_refusal_ends_pinning_and_at_the_start_leaves_torch_some(wsl, is_running, left):
    wsl.limit, wsl.size_of = 1024 * MIB, lambda _: 100 * MIB
    pinner = pinning.Pinner()
    if is_running:
        pinner.settle()
    for pool in range(20):
        pinner.pin(pool)
    assert list(wsl.pinned) == list(range(left))
    assert wsl.refusals == 1


def test_trainer_stops_pinning_batches_after_a_refusal(wsl, tmp_path):
    args = arguments(tmp_path, torch.device("cpu"), max_steps=1)
    args.dataloader_pin_memory = True
    trainer = fastoffload.Trainer(tiny_gpt2(), args, train_dataset=token_dataset(4))
    with pytest.warns(fastoffload.FallbackWarning, match="batches are not pinned"):
        trainer.train()
    assert logged(trainer, "loss")
    assert not trainer.callback_handler.train_dataloader.base_dataloader.pin_memory
    assert not trainer.get_eval_dataloader(token_dataset(4)).base_dataloader.pin_memory


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({}, 1),
        ({"LOCAL_SIZE": "4"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 3),
        ({"MPI_LOCALNRANKS": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": "8"}, 8),
    ],
)
def test_each_launcher_tells_how_many_ranks_load_together(monkeypatch, variables, count):
    monkeypatch.setattr(os, "environ", variables)
    assert local_rank_count() == count


def test_under_an_unknown_launcher_all_ranks_count_with_a_warning(monkeypatch):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "6", "LOCAL_RANK": "1"})
    with pytest.warns(fastoffload.FallbackWarning, match="Set LOCAL_WORLD_SIZE"):
        assert local_rank_count() == 6


@pytest.mark.parametrize(
    ("mine", "theirs", "routes", "chosen"),
    [
        ("worker", "master ", {"master": "10.0.0.2"}, "eth2"),
        ("master", "worker 10.0.0.2", {"10.0.0.2": "10.0.0.1"}, "eth1"),
        ("worker", "master ", {"master": "10.0.0.2", "worker": "10.0.0.2"}, None),
        ("alone", "alone 10.0.0.1", {"master": "10.0.0.1"}, None),
    ],
)
def test_gloo_gets_an_interface_only_where_its_default_is_unreachable(
    monkeypatch, mine, theirs, routes, chosen
):
    assert network._address_towards("127.0.0.1") == ""
    assert network._interface_of("127.0.0.1") == "lo"
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "master"})
    monkeypatch.setattr(socket, "gethostname", lambda: mine)
    monkeypatch.setattr(network, "_address_towards", lambda host: routes.get(host, ""))
    monkeypatch.setattr(network, "_interface_of", lambda address: f"eth{address[-1]}")
    store = dist.HashStore()
    store.set("fastoffload/address/1", theirs)
    network.choose_gloo_interface(store, 0, 2)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen


@pytest.mark.parametrize(
    ("capability", "dtype", "is_grouped"),
    [((7, 0), torch.half, False), ((8, 0), torch.half, True), ((9, 0), torch.float, False)],
)
def test_grouped_heads_are_repeated_where_no_fused_kernel_takes_them(
    monkeypatch, device, capability, dtype, is_grouped
):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.LlamaConfig(**shape, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config)
    fastoffload.prepare(model, None, fastoffload.Config(verbose=False), dtype=dtype, device=device)
    heads, stock = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, *args, **kwargs):
        heads.append(key.shape[1])
        return stock(query, key, *args, **kwargs)

    if device.type == "cpu":
        ask = attention._has_grouped_kernel
        on_gpu = SimpleNamespace(is_cuda=True, dtype=dtype, device=None)
        monkeypatch.setattr(attention, "_has_grouped_kernel", lambda _: ask(on_gpu))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    tokens = torch.zeros(1, 8, dtype=torch.long, device=device)
    model(input_ids=tokens, attention_mask=torch.ones_like(tokens))
    assert heads == [2 if is_grouped else 4]


FAULTS = {
    "NCCL error: Error while creating shared memory segment /dev/shm/nccl-a": "--shm-size",
    "NCCL error: ncclInvalidUsage. Duplicate GPU detected": "same GPU",
    "NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'": "Lower gpu_memory",
    "NCCL error: internal error": "NCCL_DEBUG=INFO",
    "Gloo connectFullMesh failed with timed out connecting": "GLOO_SOCKET_IFNAME",
    "NCCL error: remote process exited or there was a network error": "lost the other ranks",
    "[gloo/transport/tcp/pair.cc:534] Connection closed by peer": "lost the other ranks",
}


def explain_faults():
    connection, said = Ranks.current().connection, []
    connection.hang_up = lambda _: None
    for fault in FAULTS:
        with pytest.raises(fastoffload.EngineError) as caught, connection.talking("testing"):
            raise dist.DistBackendError(fault)
        said.append(str(caught.value))
    return said


def test_faults_of_nccl_and_gloo_are_named_for_what_they_are():
    said, _ = launch(explain_faults, 2)
    for message, (fault, remedy) in zip(said, FAULTS.items(), strict=True):
        assert fault in message and remedy in message
        assert ("killed" in message) == (remedy == "lost the other ranks")


def warm_up(device):
    ranks = Ranks.current()
    if device.type == "cuda":
        connect_gpus(ranks, device)
    transport = Transport(device, 0)
    is_right = exercise(transport, ranks)
    start = transport.start
    transport.start = lambda sends, receives: start([(t * 0, to) for t, to in sends], receives)
    return is_right, exercise(transport, ranks)


def test_the_warm_up_reaches_every_rank_and_notices_wrong_values(device):
    assert launch(warm_up, 3, device, device=device) == [(True, False)] * 3


def share_a_card():
    ranks, card = Ranks.current(), torch.device("cuda", 0)
    uuid = "first" if ranks.rank == 0 else "second"
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=uuid)
    _check_cards_differ(ranks, card)  # Each has its own NCCL_HOSTID.
    del os.environ["NCCL_HOSTID"]
    with pytest.raises(fastoffload.ConfigError, match=r"Ranks 1 and 2 have the same GPU \(second"):
        connect_gpus(ranks, card)
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    _check_cards_differ(ranks, card)


def test_two_ranks_on_one_card_are_named_unless_nccl_allows_them():
    launch(share_a_card, 3)


def pass_many_files():
    ranks, files = Ranks.current(), []
    if ranks.local_rank == 0:
        files = [tempfile.TemporaryFile(buffering=0) for _ in range(300)]  # noqa: SIM115
        for number, file in enumerate(files):
            file.write(b"%d %d" % (ranks.rank, number))
    files = from_local_rank(0, files, ranks)
    assert not any(os.get_inheritable(file.fileno()) for file in files)
    return [os.pread(file.fileno(), 16, 0) for file in files]


def test_each_rank_gets_the_files_of_its_own_machines_first():
    for rank, contents in enumerate(launch(pass_many_files, 4, machines=2)):
        assert contents == [b"%d %d" % (rank // 2 * 2, number) for number in range(300)]


def train_closed_to_tracing(swap_dir):
    """As in another user namespace, no rank may open what another has under /proc."""
    ranks = Ranks.current()
    libc = ctypes.CDLL(None)
    libc.capset((ctypes.c_int * 2)(0x20080522), (ctypes.c_int * 6)())  # Root may trace anything.
    libc.prctl(4, 0)  # PR_SET_DUMPABLE
    other = ranks.gather(os.getpid())[1 - ranks.rank]
    ranks.barrier()
    with pytest.raises(PermissionError):
        os.readlink(f"/proc/{other}/fd/1")
    torch.manual_seed(0)
    model, optimizer = offload(Net(depth=1), CPU, swap_dir, "ram")
    losses, _ = train(model, optimizer, batches(1, CPU) * 2)
    return ranks.local_size, losses[1] < losses[0]


def test_ranks_share_weights_without_the_right_to_trace_each_other(tmp_path):
    assert launch(train_closed_to_tracing, 2, tmp_path) == [(2, True)] * 2


@pytest.mark.parametrize(
    ("cpus", "ranks", "on_cpu", "on_gpu"),
    [(4, 1, 4, 4), (16, 2, 7, 7), (14, 1, 13, 12), (16, 1, 15, 12), (64, 2, 31, 28)],
)
def test_many_cpus_leave_some_to_a_gpus_streams(cpus, ranks, on_cpu, on_gpu, monkeypatch):
    monkeypatch.setattr(_native, "cpu_count", lambda _: cpus)
    assert worker_count(fastoffload.Config(), None, ranks) == on_cpu
    assert worker_count(fastoffload.Config(), None, ranks, has_gpu=True) == on_gpu
