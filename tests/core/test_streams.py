"""Work is ordered on the caller's stream, and can be captured in a CUDA graph."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuprnn
from tests.core.oracles import DEEP, EVERY_OPTION, LENGTHS
from tests.support import (
    CPU,
    CUDNN,
    FUSED,
    assert_close,
    assert_results_close,
    assert_same_bits,
    forward,
    infer,
    named,
    on,
    on_gpu,
    random_case,
    run,
    train,
    widened,
)

fast = on(CUDNN, FUSED)
DELAY = 200_000_000


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def delay(cupy, cycles=DELAY):
    """Keep the current stream busy."""
    source = (
        'extern "C" __global__ void delay(long long n) { for (long long t = clock64(); clock64() - t < n;); }'
    )
    cupy.RawKernel(source, "delay")((1,), (1,), (np.int64(cycles),))


def flatly_named(y, state, dw, dx, dstate):
    """`named` with dw in one piece, which takes fewer waits for the GPU."""
    return named(y, state, {"flat": dw.flat}, dx, dstate)


def copy_values(source, target):
    """Write one case's arrays into another's, on the current stream."""
    arrays = ((case.w.flat, case.x, case.dy, *case.state, *case.dstate) for case in (source, target))
    for values, destination in zip(*arrays, strict=True):
        if values is not None:
            destination[...] = values


@on_gpu
def test_work_waits_for_what_the_stream_holds(target, cupy):
    case = random_case(precision="float32", lengths=LENGTHS, **DEEP)
    with cupy.cuda.Stream(non_blocking=True):
        source, moved = case.to(target), random_case(precision="float32", data_seed=1, **DEEP).to(target)
        moved = moved.but(lengths=LENGTHS)
        train(moved)
        delay(cupy, 1)
        copy_values(moved, moved.mapped(cupy.copy))  # compiling must not use up the delay
        delay(cupy)
        copy_values(source, moved)
        results = named(*train(moved))
    assert_results_close(results, run(widened(case), CPU), case)


@fast
def test_hundreds_of_calls_without_waiting(target, cupy):
    case, rng = (
        random_case(precision="float16", steps=12, size=9, **DEEP).to(target),
        np.random.default_rng(0),
    )
    cases = [case.but(lengths=rng.integers(0, 13, 9) if index % 2 else None) for index in range(300)]
    unsynchronised = [train(each) for each in cases]
    for each, results in zip(cases, unsynchronised, strict=True):
        cupy.cuda.Device().synchronize()
        assert_same_bits(flatly_named(*results), flatly_named(*train(each)))


def assert_threads_agree(target, threads, repeats, enter_stream):
    """Each thread repeats its own problem, all of one shape, so shared scratch would mix them."""
    lengths = np.arange(16) % 9 + 12
    cases = [
        random_case(precision=target.precision, steps=20, size=16, data_seed=seed, lengths=lengths, **DEEP)
        for seed in range(threads)
    ]

    def repeat(case):
        with enter_stream():
            moved = case.to(target)
            results = [train(moved) for _ in range(repeats)]
            return [flatly_named(*result) for result in results]

    with ThreadPoolExecutor(threads) as pool:
        by_thread = list(pool.map(repeat, cases))
    for case, results in zip(cases, by_thread, strict=True):
        assert_results_close(results[0], flatly_named(*train(widened(case).to(CPU))), case)
        for later in results[1:]:
            assert_same_bits(later, results[0])


def test_two_threads_on_the_cpu():
    assert_threads_agree(CPU, 2, 3, contextlib.nullcontext)


@fast
def test_two_threads_on_the_default_stream(target):
    assert_threads_agree(target, 2, 20, contextlib.nullcontext)


@fast
@pytest.mark.stress
def test_four_threads_on_their_own_streams(target, cupy):
    assert_threads_agree(target, 4, 100, lambda: cupy.cuda.Stream(non_blocking=True))


def captured(stream, work):
    stream.begin_capture()
    try:
        results = work()
    finally:
        graph = stream.end_capture()
    return graph, results


def assert_replays(cupy, work, target, **settings):
    """Replays follow new values in the same arrays, and leave memory that was handed out since alone."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        case, *others = (random_case(data_seed=seed, **settings).to(target) for seed in range(3))
        others = [other.but(options=case.options) for other in others]
        expected = [named(*work(other)) for other in others]
        graph, results = captured(stream, lambda: work(case))
        for other, eager in zip(others, expected, strict=True):
            bystanders = [cupy.full(128 << (index % 10), 7, "int32") for index in range(100)]
            copy_values(other, case)
            graph.launch(stream)
            assert all((bystander.get() == 7).all() for bystander in bystanders)
            assert_same_bits(named(*results), eager)
            del bystanders
            cuprnn.clear_cache()


@fast
@pytest.mark.parametrize("work", [infer, train])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "settings", [{}, {"lengths": LENGTHS, "dropout": 0.3, **DEEP}], ids=["plain", "ragged"]
)
def test_a_warm_call_can_be_captured(settings, precision, work, target, cupy):
    assert_replays(cupy, work, target, precision=precision, **settings)


@on(FUSED)
def test_every_option_can_be_captured(target, cupy):
    settings = {"learned_state": True, "peephole": True, "cell_clip": 0.8, "layer_norm": True} | EVERY_OPTION
    settings |= {"precision": "float32", "lengths": LENGTHS, "num_layers": 2, "output": "last"}
    assert_replays(cupy, lambda case: train(case, truncate=4), target, **settings)


@fast
def test_a_capture_may_follow_a_warm_up_on_another_stream(target, cupy):
    case = random_case(precision="float32", lengths=LENGTHS).to(target)
    expected = named(*train(case))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        graph, results = captured(stream, lambda: train(case))
        graph.launch(stream)
        assert_same_bits(named(*results), expected)
    assert cuprnn.memory_info().graphs > 0
    cuprnn.clear_cache(graphs=True)
    assert cuprnn.memory_info().graphs == 0


@on(FUSED)
def test_new_lengths_can_be_captured(target, cupy):
    case = random_case(precision="float32", lengths=LENGTHS).to(target)
    named(*infer(case))
    other = case.but(lengths=LENGTHS[::-1])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        graph, results = captured(stream, lambda: infer(other))
        graph.launch(stream)
        assert_same_bits(named(*results), named(*infer(other)))


@fast
def test_a_tape_outlives_a_backward_on_another_stream(target, cupy):
    case, other = (random_case(precision="float32", data_seed=seed, **DEEP) for seed in range(2))
    expected = run(case, target)
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    with second:
        train(other.to(target))
        delay(cupy, 1)  # compiling must not use up the delay
    with first:
        case, other = case.to(target), other.to(target)
        y, state, tape = forward(case)
    second.wait_event(first.record())
    with second:
        delay(cupy)
        gradients = cuprnn.backward(tape, case.dy, case.dstate)
    with first:
        for _ in range(4):
            forward(other)
    cupy.cuda.Device().synchronize()
    assert_same_bits(named(y, state, *gradients), expected)


@on(FUSED)
def test_another_thread_may_wait_for_the_device_at_any_time(target, cupy):
    case, rng, done = random_case(precision="float16").to(target), np.random.default_rng(0), threading.Event()

    def wait_often():
        while not done.is_set():
            cupy.cuda.runtime.deviceSynchronize()

    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(wait_often)
        try:
            results = [train(case.but(lengths=rng.integers(1, 8, 5) if i % 3 else None)) for i in range(61)]
        finally:
            done.set()
        waiter.result()
    assert_same_bits(flatly_named(*results[-1]), flatly_named(*results[0]))


@on(FUSED)
def test_a_thread_that_ends_does_not_wait_for_other_streams(target, cupy):
    case = random_case(precision="float32").to(target)
    cupy.cuda.Device().synchronize()  # other streams do not wait for the uploads

    def request():
        with cupy.cuda.Stream(non_blocking=True):
            return named(*infer(case))

    expected = request()
    with cupy.cuda.Stream(non_blocking=True) as busy:
        delay(cupy, 1)
        delay(cupy, 20 * DELAY)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(request)
    assert not busy.done
    assert_same_bits(answer.result(), expected)
    busy.synchronize()


@pytest.mark.gpu
def test_captured_steps_of_a_stream_leave_other_arrays_alone(cupy):
    case = random_case(precision="float32", size=1).to(FUSED)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        live = cuprnn.layers.Stream(case.w)
        live(case.x[0])
        graph, y = captured(stream, lambda: [live(x_t) for x_t in case.x[1:5]][-1])
        bystanders = [cupy.full(24, 7, "int32") for _ in range(200)]
        graph.launch(stream)
        assert all((bystander.get() == 7).all() for bystander in bystanders)
        assert_close(y, cuprnn.infer(case.w, case.x)[0][4], "float32")


@fast
@pytest.mark.parametrize("kind", ["weights", "stack", "layer"])
def test_every_replay_draws_new_masks_unless_it_has_a_seed(kind, target, cupy):
    case = random_case(precision="float32", num_layers=2).to(target)
    parts = [cuprnn.init("gru", size, 24, seed=0, device="cuda") for size in (11, 24)]
    w, options = (
        cuprnn.Stack(parts) if kind == "stack" else case.w,
        {"dropout": 0.5, "backend": target.backend},
    )
    layer = cuprnn.layers.LSTM.from_weights(case.w, seed=0, **options)

    def work(seed=None):
        if kind == "layer":
            return layer(case.x, seed=seed)[0], layer.backward(case.dy)[0], None
        y, _, tape = cuprnn.forward(w, case.x, seed=seed, **options)
        return y, cuprnn.backward(tape, case.dy)[1], tape.seed

    with cupy.cuda.Stream() as stream:
        for seed in (None, 3):
            work(seed)
            stream.begin_capture()
            y, dx, drawn = work(seed)
            graph, replays = stream.end_capture(), set()
            for _ in range(3):
                graph.launch(stream)
                replays.add(y.get().tobytes())
            assert len(replays) == (3 if seed is None else 1)
            if kind == "weights":
                assert_same_bits(dx, work(int(drawn))[1])


@pytest.mark.gpu
def test_a_noisy_stream_refuses_to_be_captured(cupy):
    w, x = cuprnn.init(cuprnn.cells.LeakyRNN(), 4, 8, device="cuda"), cupy.ones((1, 4), "float32")
    with cupy.cuda.Stream() as stream:
        steps = cuprnn.layers.Stream(w)
        steps(x)
        stream.begin_capture()
        with pytest.raises(cuprnn.Unsupported, match="repeat its noise"):
            steps(x)
        stream.end_capture()


@on(FUSED)
def test_a_busy_stream_holds_up_neither_the_host_nor_the_same_call_on_another(target, cupy, early_graphs):
    case = random_case(precision="float16", lengths=LENGTHS).to(target)
    busy, free = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    for stream in (busy, free, busy, free):
        with stream:  # the pool must hold enough for what follows
            warm = [train(case) for _ in range(20)]
            expected = flatly_named(*warm[0])
            del warm
    with busy:
        delay(cupy, 4_000_000_000)
        delayed = busy.record()
        queued = [train(case) for _ in range(20)]
    with free:
        assert_same_bits(flatly_named(*train(case)), expected)
    assert not delayed.done
    with busy:
        for results in queued:
            assert_same_bits(flatly_named(*results), expected)


@on(FUSED)
def test_a_call_prepares_itself_while_another_thread_captures(target, cupy, early_graphs):
    case, own = random_case(precision="float16").to(target), cupy.cuda.Stream(non_blocking=True)

    def work():
        with own:
            return train(case)

    cuprnn.clear_cache()
    with own:
        expected, array = flatly_named(*work()), cupy.zeros(4)
        array += 1
        cupy.empty(1 << 26, "uint8")  # for the pool, which may not ask the driver during the capture
        own.synchronize()
    with ThreadPoolExecutor(1) as pool, cupy.cuda.Stream(non_blocking=True) as stream:
        pool.submit(cupy.cuda.runtime.setDevice, cupy.cuda.runtime.getDevice()).result()
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        results = pool.submit(work).result()
        array += 1
        stream.end_capture().launch(stream)
        stream.synchronize()
    with own:
        assert_same_bits(flatly_named(*results), expected)
    assert array.tolist() == [2] * 4
