"""The kernel as a citizen of its process: threads, forks, signals, memory and settings."""

import ctypes.util
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from xplinear import _kernel, linear

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely with threads")
lists_threads = pytest.mark.skipif(sys.platform == "darwin", reason="lists the process's threads")
two_cpus = pytest.mark.skipif(_kernel.threads.usable_cpus() < 2, reason="needs two CPUs")
needs_libgomp = pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs libgomp")

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
from xplinear import Linear, _kernel, attention, linear
X = np.random.default_rng(0).standard_normal((300, 300), np.float32)
# Broadcast operands take no memory, and a product of these would take hours.
ENDLESS = np.broadcast_to(np.float32(1), (2000, 1 << 32))
def status(field):
    return int(next(line for line in open("/proc/self/status") if field in line).split()[1])
def thread_ids():
    if sys.platform == "linux":
        return set(map(int, os.listdir("/proc/self/task")))
    from ctypes import c_uint32, c_void_p, windll
    every_thread, entry, found = 4, (c_uint32 * 7)(28), set()  # a THREADENTRY32, with its size
    snapshot = c_void_p(windll.kernel32.CreateToolhelp32Snapshot(every_thread, 0))
    advance = windll.kernel32.Thread32First
    while advance(snapshot, entry):
        _, _, thread, process, *_ = entry
        found |= {thread} if process == os.getpid() else set()
        advance = windll.kernel32.Thread32Next
    return found
def threads_started_by(call):
    before = thread_ids()
    call()
    return list(thread_ids() - before)
def interrupt_soon(seconds):
    if sys.platform == "win32":  # where os.kill would end the process
        threading.Timer(seconds, signal.raise_signal, [signal.SIGINT]).start()
    else:
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGINT]).start()
"""


def run(program, first="", **variables):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    return subprocess.run(
        [sys.executable, "-c", first + PRELUDE + textwrap.dedent(program)],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=120,  # against a hang, not a measure of speed
        check=False,
    )


def output(program, first="", **variables):
    result = run(program, first, **({"XPLINEAR_NUM_THREADS": "3"} | variables))
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_many_python_threads_get_their_own_results():
    rng = np.random.default_rng(0)
    W = rng.standard_normal((400, 300), np.float32)
    batches = [rng.standard_normal((rows, 300), np.float32) for rows in range(1, 81)]
    wanted = [linear(X, W).tobytes() for X in batches]
    with threadpool_limits(3), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda X: linear(X, W).tobytes(), batches * 5)) == wanted * 5


@lists_threads
def test_a_second_caller_gets_the_workers_that_the_first_does_not_want():
    program = """
        def forever():
            with _kernel.threads.at_most(2):
                linear(ENDLESS, ENDLESS)
        before = thread_ids()
        threading.Thread(target=forever, daemon=True).start()
        while len(thread_ids() - before) < 2:
            time.sleep(0.01)
        print(len(threads_started_by(lambda: linear(X, X))))
    """
    assert output(program, XPLINEAR_NUM_THREADS="6") == "3"


@pytest.mark.parametrize(
    "call",
    [
        "linear(ENDLESS, ENDLESS)",
        "linear(ENDLESS[:1], ENDLESS[:64])",
        "attention(X[:, :64], ENDLESS[:64].T, ENDLESS[:64].T)",
    ],
)
def test_ctrl_c_stops_a_call_that_released_the_gil(call):
    # The timer's thread can send the signal only if the call has let go of the GIL.
    program = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        wanted = linear(X, X)
        interrupt_soon(0.2)
        try:
            {call}
        except KeyboardInterrupt:
            print(np.array_equal(linear(X, X), wanted))
    """
    assert output(program) == "True"


def test_a_signal_handler_may_call_the_kernel():
    program = """
        ones = ENDLESS[:100, :1 << 20]
        seen, wanted = [], linear(X, X)
        def handle(*_):
            seen.append(np.array_equal(linear(X, X), wanted))
            interrupt_soon(0.05)  # a fixed period would outrun a slow build
        signal.signal(signal.SIGINT, handle)
        interrupt_soon(0.05)
        Y = linear(ones, ones)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print(set(seen), set(Y.ravel().tolist()))
    """
    assert output(program) == "{True} {1048576.0}"


@forks
def test_a_child_forked_during_a_call_has_its_own_pool():
    program = """
        wanted = linear(X, X)
        threading.Thread(target=linear, args=(ENDLESS, ENDLESS), daemon=True).start()
        time.sleep(0.1)
        if os.fork() == 0:
            print(np.array_equal(linear(X, X), wanted), status("Threads"), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output(program) == "True 3"


@forks
def test_a_child_forked_while_a_loaded_layer_is_packed_can_pack_it_and_others():
    program = """
        import pickle
        layer, x = Linear(np.tile(X, (4, 2))).freeze(), X[:2].ravel()
        first, second = (pickle.loads(pickle.dumps(layer)) for _ in range(2))
        pack, is_packing = _kernel.native.pack, threading.Event()
        def stalled(*arguments):
            is_packing.set()
            threading.Event().wait()
        _kernel.native.pack = stalled
        threading.Thread(target=first, args=(x,), daemon=True).start()
        is_packing.wait()
        _kernel.native.pack = pack
        if os.fork() == 0:
            signal.alarm(100)
            print([np.array_equal(each(x), layer(x)) for each in (second, first)], flush=True)
            os._exit(0)
        os.wait()
    """
    assert output(program) == "[True, True]"


@forks
def test_a_child_forked_during_a_first_calls_import_can_make_that_call():
    program = """
        is_importing = threading.Event()
        def stall(event, arguments):
            if event == "import" and arguments[0].startswith("array_api_compat.numpy."):
                if not is_importing.is_set():
                    is_importing.set()
                    time.sleep(0.2)
        sys.addaudithook(stall)
        def call():
            return Linear(X).freeze().rows([0]).shape
        threading.Thread(target=call).start()
        assert is_importing.wait(100)
        if os.fork() == 0:
            signal.alarm(100)
            print(call(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output(program) == "(1, 300)"


def test_calls_at_interpreter_exit():
    program = """
        import atexit
        wanted = linear(X, X)
        def forever():
            while True:
                linear(X, X)
        for _ in range(3):
            threading.Thread(target=forever, daemon=True).start()
        atexit.register(lambda: print(np.array_equal(linear(X, X), wanted)))
    """
    assert output(program) == "True"


def test_idle_workers_stop_using_the_cpu():
    program = """
        linear(X, X)
        used = -1
        while time.process_time() - used > 0.02:
            used = time.process_time()
            time.sleep(0.2)
    """
    output(program)  # which times out if they never do


@linux_only
def test_idle_workers_sleep():
    program = """
        workers = threads_started_by(lambda: linear(X, X))
        def states():
            return [open(f"/proc/self/task/{w}/stat").read().rpartition(")")[2][1] for w in workers]
        while states() != ["S", "S"]:
            time.sleep(0.01)
        print(len(workers))
    """
    assert output(program) == "2"


@linux_only
@pytest.mark.measures_memory
def test_a_failed_allocation_is_a_memory_error():
    program = """
        import resource
        wide = np.ones((1000, 3000), np.float16)
        Y = np.empty((1000, 1000), np.float16)
        operation = _kernel.native.Operation(x="float16", w="float16", y="float16")
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") << 10, -1))
        hoard = []
        try:
            while True:
                hoard.append(bytearray(1 << 17))
        except MemoryError:
            pass
        try:
            operation.multiply(wide, wide, None, Y)
        except MemoryError as error:
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            print("kernel" in str(error), float(linear(wide, wide)[-1, -1]))
    """
    assert output(program) == "True 3000.0"


@linux_only
@pytest.mark.measures_memory
def test_a_call_needs_little_beyond_its_result():
    program = """
        W = np.ones((4096, 4096), np.float16)
        strided = np.ones((64, 64, 4096), np.float32).transpose(1, 0, 2)
        layers = [Linear(W).freeze(storage) for storage in ("bfloat16", "int8")]
        open("/proc/self/clear_refs", "w").write("5")  # forget the peak so far
        before = status("VmRSS")
        linear(strided, W[:16]), linear(W[:200], W), linear(W[:200], W, layout="in_out")
        [layer(W[:rows]) for layer in layers for rows in (1, 200)]
        print(status("VmHWM") - before)
    """
    assert int(output(program, XPLINEAR_NUM_THREADS="1")) < 16 << 10


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({"XPLINEAR_NUM_THREADS": "5", "OMP_NUM_THREADS": "1"}, 5),
        ({"XPLINEAR_NUM_THREADS": "", "OMP_NUM_THREADS": "3,1"}, 3),
        ({"XPLINEAR_NUM_THREADS": "", "OPENBLAS_NUM_THREADS": "5"}, 5),
        ({"XPLINEAR_NUM_THREADS": "", "MKL_NUM_THREADS": "5", "OMP_NUM_THREADS": "x"}, 5),
        ({"XPLINEAR_NUM_THREADS": "", "MKL_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, 3),
        ({"XPLINEAR_NUM_THREADS": "", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "3"}, 1),
        ({"XPLINEAR_NUM_THREADS": ""}, _kernel.threads.usable_cpus()),
    ],
)
def test_threads_follow_the_environment(variables, threads):
    assert output("print(_kernel.native.get_threads())", **variables) == str(threads)


@lists_threads
def test_limits_decide_how_many_workers_start():
    program = """
        import threadpoolctl
        before = thread_ids()
        with threadpoolctl.threadpool_limits(1):
            linear(X, X)
        with _kernel.threads.at_most(1):
            linear(X, X)
        limited = len(thread_ids() - before)
        linear(X, X)
        print(limited, len(thread_ids() - before))
    """
    assert output(program) == "0 2"


@lists_threads
@two_cpus
@pytest.mark.parametrize(
    "call",
    [
        "native.Operation().multiply(X, X, None, Y, 2)",
        "native.Operation().attend(X, X, X, None, None, None, None, Y, 2)",
    ],
)
@pytest.mark.parametrize(("limit", "started"), [("", "0 0 0 1"), ("1", "0 0 0 0")])
def test_a_call_that_names_its_threads_passes_a_default_but_no_limit(call, limit, started):
    program = f"""
        import threadpoolctl
        native, Y = _kernel.native, X.copy()
        counts = [len(threads_started_by(lambda: linear(X, X)))]
        with threadpoolctl.threadpool_limits(1):
            counts.append(len(threads_started_by(lambda: {call})))
        with _kernel.threads.at_most(1):
            counts.append(len(threads_started_by(lambda: {call})))
        print(*counts, len(threads_started_by(lambda: {call})))
    """
    assert output(program, OMP_NUM_THREADS="1", XPLINEAR_NUM_THREADS=limit) == started


@linux_only
@two_cpus
@needs_libgomp
@pytest.mark.parametrize("when", ["before the import", "after the import", "after a call"])
def test_workers_are_not_bound_with_the_main_thread_by_openmp(when):
    first = f"""
import ctypes, os
cpus = os.sched_getaffinity(0)
def load_openmp(now):
    if now == {when!r}:
        ctypes.CDLL("libgomp.so.1")
load_openmp("before the import")
"""
    program = """
        load_openmp("after the import")
        workers = threads_started_by(lambda: linear(X, X))
        load_openmp("after a call")
        time.sleep(0.01)
        linear(X, X)
        (bound,) = os.sched_getaffinity(0)
        print({os.sched_getaffinity(worker) == cpus - {bound} for worker in workers})
        print(_kernel.native.get_threads())
    """
    variables = {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads", "XPLINEAR_NUM_THREADS": ""}
    wanted = ["{True}", str(_kernel.threads.usable_cpus())]
    assert output(program, first, **variables).split() == wanted


@linux_only
@needs_libgomp
@pytest.mark.parametrize("choose", ["min", "max"])
def test_workers_stay_within_a_taskset_under_openmp(choose):
    first = f"""
import ctypes, os
cpus = {{{choose}(os.sched_getaffinity(0))}}
os.sched_setaffinity(0, cpus)
ctypes.CDLL("libgomp.so.1")
"""
    program = """
        workers = threads_started_by(lambda: linear(X, X))
        print([os.sched_getaffinity(w) == cpus for w in workers], _kernel.threads.usable_cpus())
    """
    assert output(program, first, OMP_PROC_BIND="close") == "[True, True] 1"


@linux_only
@two_cpus
def test_workers_leave_the_cpus_that_the_process_gave_up_and_come_back():
    program = """
        cpus = os.sched_getaffinity(0)
        workers = threads_started_by(lambda: linear(X, X))
        for kept in ({min(cpus)}, {max(cpus)}, cpus):
            os.sched_setaffinity(0, kept)
            time.sleep(0.01)
            with _kernel.threads.at_most(2):
                linear(X, X)
            for used in map(os.sched_getaffinity, workers):
                print(used <= kept and len(used) >= len(kept) - 1)
    """
    assert output(program).split() == 6 * ["True"]


@pytest.mark.skipif(sys.platform != "win32", reason="sets Windows' affinity mask")
def test_threads_follow_the_affinity_mask():
    first = """
from ctypes import c_size_t, c_void_p, windll
assert windll.kernel32.SetProcessAffinityMask(c_void_p(-1), c_size_t(1))  # of this process
"""
    assert output("print(_kernel.native.get_threads())", first, XPLINEAR_NUM_THREADS="") == "1"


def test_threadpoolctl_sees_the_kernel():
    with threadpool_limits(5):
        (ours,) = [pool for pool in threadpool_info() if pool["internal_api"] == "xplinear"]
    assert ours["num_threads"] == 5


@pytest.mark.parametrize(
    ("variable", "value", "mend"),
    [
        ("XPLINEAR_KERNEL", "sse", ", ".join(["off", *sorted(_kernel.native.INSTRUCTION_SETS)])),
        ("XPLINEAR_KERNEL", "avx2" if _kernel.ISA.startswith("neon") else "neon", "this CPU lacks"),
        ("XPLINEAR_NUM_THREADS", "0", "whole number"),
    ],
)
def test_a_bad_setting_is_named(variable, value, mend):
    result = run("", **{variable: value})
    assert result.returncode != 0
    assert variable in result.stderr.splitlines()[-1]
    assert mend in result.stderr.splitlines()[-1]
