"""How native code hands work to other threads, and the floating-point mode that all of it runs in.

Every thread has a mailbox in one array. A leader posts a range of the work in some that follow its own, does
the first range, and then takes back any that no helper has begun. So a helper that is late, or has no core,
holds nothing up. With a stride, it leaves out the mailboxes of those whom each helper leads in turn.

The helpers either `serve` for ever, or are OpenMP's threads for the length of one `run`.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from cuprnn.backends.cpu.native import ir
from cuprnn.backends.cpu.native.ir import INT, POINTER, VOID, WORD, Function, Module, Type, Value
from cuprnn.backends.target import LINE, Target

MAILBOX_BYTES = 4 * LINE  # it has two lines, and neighbouring ones are fetched together
_IDLE, _POSTED, _TAKEN = range(3)
_SPINS_TO_YIELD, _SPINS_TO_SLEEP = 1 << 8, 1 << 14


class Mailbox(NamedTuple):
    state: ir.Word = _IDLE
    work: ir.Word = 0
    argument: ir.Word = 0
    first: ir.Word = 0
    last: ir.Word = 0
    is_asleep: ir.Word = 0
    alarm: ir.Word = 0  # the lock that its helper sleeps on
    acquire: ir.Word = 0  # this and the rest are C functions
    release: ir.Word = 0
    sched_yield: ir.Word = 0
    parallel: ir.Word = 0  # these two are OpenMP's, if its threads are the helpers
    thread_number: ir.Word = 0


class Team(NamedTuple):
    """A leader's mailbox, and how many threads work with it, itself too. One thread needs no mailbox."""

    mailbox: ir.Word
    size: ir.Word

    def share(
        self, share_out: Function | Value, work: Function | Value, argument: Value, count: ir.Word
    ) -> None:
        """work(argument, first, last), for ranges that make up `count`."""
        f = argument.function
        is_shared = self.size > 1
        with f.when(is_shared):
            f.call(share_out, self.mailbox, 1, self.size, work, argument, count)
        with f.when(is_shared ^ 1):
            f.call(work, argument, 0, count)


def define(module: Module, target: Target) -> Function:
    """Define the entry points, and return `share_out`, which is `run` for a caller in the right mode.

    run(mailbox, stride, threads, work, argument, count)   as `Team.share`
    serve(mailbox)                                         do what is posted, for ever

    Two kinds of work take a list: a routine, the number of threads, that of the items, and their addresses.

    each(list, thread, _)       routine(item), for the thread's items
    every(list, first, last)    routine(item, first, last), for all items
    """
    for name in ("each", "every"):
        f = module.function(name, POINTER, INT, INT)
        listed, first, last = f.arguments
        start, step, own = (first, (listed + 8).load(), ()) if name == "each" else (0, 1, (first, last))
        with f.each(start, (listed + 16).load(), step) as index:
            f.call(listed.load(POINTER), (listed + (index * 8 + 24)).load(POINTER), *own)

    share_out = _share_out(module, target)
    run = module.function("run", *(each.type for each in share_out.arguments))
    words, mailbox = run.local(8 * len(run.arguments)), run.arguments[0]
    (parallel,) = run.either(mailbox.differs(0), lambda: [_fields(mailbox).parallel.load(POINTER)], [0])
    with run.when(parallel.equals(0)), _flushing_denormals(run, target):
        run.call(share_out, *run.arguments)
    with run.when(parallel.differs(0)):  # in the caller's mode, which a new thread would keep
        ir.write(words, run.arguments)
        _write(_fields(mailbox).state, _TAKEN)
        # It asks for no number of threads, since OpenMP would end those that it leaves out.
        run.call(parallel, _region(module, target, share_out), words, *[run.value(0, WORD)] * 2)
    _serve(module, target)
    return share_out


def _fields(mailbox: Value) -> Mailbox:
    """The address of each."""
    return Mailbox._make(mailbox + 8 * index for index in range(len(Mailbox._fields)))


def _share_out(module: Module, target: Target) -> Function:
    f = module.function("share_out", POINTER, INT, INT, POINTER, POINTER, INT)
    own, stride, threads, work, argument, count = f.arguments
    threads = threads.at_most(count)
    with f.when(threads <= 1):
        f.call(work, argument, 0, count)
        f.leave()

    @contextlib.contextmanager
    def helpers() -> Iterator[tuple[Value, Mailbox]]:
        with f.each(1, threads) as index:
            yield index, _fields(own + index * stride * MAILBOX_BYTES)

    with helpers() as (index, box):
        box.work.store(work)
        box.argument.store(argument)
        box.first.store(index * count // threads)
        box.last.store((index + 1) * count // threads)
        _write(box.state, _POSTED)
    # It may miss one that is just falling asleep. That one's range is taken back.
    with helpers() as (_, box):
        _wake(box)
    f.call(work, argument, 0, count // threads)
    with helpers() as (_, box), _having_changed(box.state, _POSTED, _IDLE):
        f.call(work, argument, box.first.load(), box.last.load())
    with helpers() as (_, box):
        loop = f.loop(1)
        loop.leave_unless(read(box.state).differs(_IDLE))
        _pause(box, loop.values[0], target)
        loop.repeat(loop.values[0] + 1)
    return f


def _serve(module: Module, target: Target) -> None:
    f = module.function("serve", POINTER)
    box = _fields(f.arguments[0])
    with _flushing_denormals(f, target):
        for_ever, waiting = f.loop(), f.loop(1)
        (spins,) = waiting.values
        waiting.leave_unless(read(box.state).differs(_POSTED))
        _pause(box, spins, target)
        waiting.repeat(spins + 1, provided=spins < _SPINS_TO_SLEEP)
        with f.when(spins >= _SPINS_TO_SLEEP), _having_changed(box.is_asleep, 0, 1):
            with f.when(read(box.state).equals(_POSTED)):
                _wake(box)
            f.call(box.acquire.load(POINTER), box.alarm.load(POINTER), f.value(1, WORD), result=WORD)
        _take(box)
        for_ever.repeat()


def _region(module: Module, target: Target, share_out: Function) -> Function:
    """What each of OpenMP's threads does with the arguments of `run`. The first one is the caller."""
    f = module.function("region", POINTER)
    arguments = [(f.arguments[0] + 8 * i).load(each.type) for i, each in enumerate(share_out.arguments)]
    own, stride, threads = arguments[:3]
    first = _fields(own)
    index = f.call(first.thread_number.load(POINTER), result=WORD).cast("zext", INT)
    with _flushing_denormals(f, target), f.when(index < stride * threads):
        with f.when(index.equals(0)):
            f.call(share_out, *arguments)
            _write(first.state, _IDLE)
        box, waiting = _fields(own + index * MAILBOX_BYTES), f.loop(1)
        waiting.leave_unless(read(first.state).differs(_IDLE))
        _take(box)
        _pause(box, waiting.values[0], target)
        waiting.repeat(waiting.values[0] + 1)
    return f


def _take(box: Mailbox) -> None:
    with _having_changed(box.state, _POSTED, _TAKEN):
        box.work.function.call(
            box.work.load(POINTER), box.argument.load(POINTER), box.first.load(), box.last.load()
        )
        _write(box.state, _IDLE)


def _wake(box: Mailbox) -> None:
    with _having_changed(box.is_asleep, 1, 0):
        box.alarm.function.call(box.release.load(POINTER), box.alarm.load(POINTER))


def read(word: Value) -> Value:
    """A word that other threads write."""
    return word.function.emit(INT, f"load atomic i64, {word.pointing_to(INT)} acquire, align 8")


def _write(word: Value, value: int) -> None:
    word.function.do(f"store atomic i64 {value}, {word.pointing_to(INT)} release, align 8")


@contextlib.contextmanager
def _having_changed(word: Value, old: int, new: int) -> Iterator[None]:
    """The body runs in the one thread that did. It looks first, as even a failed exchange takes the line."""
    f = word.function
    with f.when(read(word).equals(old)):
        pair = f.emit(
            Type("{i64, i1}"), f"cmpxchg {word.pointing_to(INT)}, i64 {old}, i64 {new} seq_cst acquire"
        )
        with f.when(f.emit(Type("i1"), f"extractvalue {pair}, 1")):
            yield


def _pause(box: Mailbox, spins: Value, target: Target) -> None:
    f = spins.function
    if target.is_x86:
        f.intrinsic("x86.sse2.pause", VOID)
    else:
        f.intrinsic("aarch64.isb", VOID, f.value(15, WORD))
    with f.when((spins & _SPINS_TO_YIELD - 1).equals(0)):
        f.call(box.sched_yield.load(POINTER), result=WORD)


@contextlib.contextmanager
def _flushing_denormals(f: Function, target: Target) -> Iterator[None]:
    """Round to nearest, trap nothing and flush to zero. The caller's mode comes back afterwards."""
    if target.is_x86:
        callers, ours = f.local(4), f.local(4)
        f.intrinsic("x86.sse.stmxcsr", VOID, callers)
        ours.store(f.value(0x9FC0, WORD))
        f.intrinsic("x86.sse.ldmxcsr", VOID, ours)
        yield
        f.intrinsic("x86.sse.ldmxcsr", VOID, callers)
    else:
        register = Value(f, Type("metadata"), '!{!"fpcr"}')
        callers = f.intrinsic("read_volatile_register.i64", INT, register)
        f.intrinsic("write_register.i64", VOID, register, f.value(1 << 24))
        yield
        f.intrinsic("write_register.i64", VOID, register, callers)
