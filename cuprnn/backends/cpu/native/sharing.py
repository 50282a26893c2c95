"""How native code hands work to other threads, and the floating-point mode that all of it runs in.

A team is an array of mailboxes, one for each helper. The leader posts a share in each, does its own, and
then takes back any that no helper has begun. So a helper that is late, or has no core, holds nothing up.
"""

import contextlib
from collections.abc import Iterator

from cuprnn.backends.cpu.native.ir import INT, POINTER, VOID, WORD, Function, Module, Type, Value
from cuprnn.backends.target import LINE, Target

MAILBOX_BYTES = 2 * LINE  # neighbouring lines are fetched together
# Mailbox 0 is the leader's. It holds the address of `sched_yield`, and how many helpers must stay awake.
YIELD_OFFSET, WANTED_OFFSET = 0, 8
_STATE, _WORK, _ARGUMENT, _SHARE = 0, 8, 16, 24
_IDLE, _POSTED, _TAKEN = range(3)
_SPINS_TO_YIELD, _SPINS_TO_SLEEP = 1 << 8, 1 << 13


def define(module: Module, target: Target) -> Function:
    """Define the entry points, and return `share_out`, for callers that are in the right mode already.

    run(team, work, argument, shares)   work(argument, share) for each share; `team` may be null
    serve(team, helper)                 do what is posted, until it is not wanted and nothing comes
    each(list, share)                   work that calls a routine for every so many items. The list has the
                                        routine, that number, the number of items, and each one's address
    """
    each = module.function("each", POINTER, INT)
    listed, share = each.arguments
    with each.each(share, (listed + 16).load(), (listed + 8).load()) as index:
        each.call(listed.load(POINTER), (listed + (index * 8 + 24)).load(POINTER))

    share_out = _share_out(module, target)
    run = module.function("run", POINTER, POINTER, POINTER, INT)
    with _flushing_denormals(run, target):
        run.call(share_out, *run.arguments)

    serve = module.function("serve", POINTER, INT)
    team, helper = serve.arguments
    with _flushing_denormals(serve, target):
        mailbox = team + helper * MAILBOX_BYTES
        loop = serve.loop(0)
        (spins,) = loop.values
        is_posted = _state(mailbox).equals(_POSTED)
        with serve.when(is_posted), serve.when(_claim(mailbox, _TAKEN)):
            work, argument = ((mailbox + offset).load(POINTER) for offset in (_WORK, _ARGUMENT))
            serve.call(work, argument, (mailbox + _SHARE).load())
            _set_state(mailbox, _IDLE)
        spins = is_posted.choose(1, spins + 1)
        _pause(team, spins, target)
        loop.repeat(spins, provided=(spins < _SPINS_TO_SLEEP) | (helper <= _state(team + WANTED_OFFSET)))
    return share_out


def _share_out(module: Module, target: Target) -> Function:
    f = module.function("share_out", POINTER, POINTER, POINTER, INT)
    team, work, argument, shares = f.arguments
    posted = team.equals(0).choose(1, shares)
    with f.each(1, posted) as share:
        mailbox = team + share * MAILBOX_BYTES
        for offset, value in ((_WORK, work), (_ARGUMENT, argument), (_SHARE, share)):
            (mailbox + offset).store(value)
        _set_state(mailbox, _POSTED)
    with f.each(0, shares - posted + 1) as share:
        f.call(work, argument, share)
    with f.each(1, posted) as share, f.when(_claim(team + share * MAILBOX_BYTES, _IDLE)):
        f.call(work, argument, share)
    with f.each(1, posted) as share:
        loop = f.loop(1)
        loop.leave_unless(_state(team + share * MAILBOX_BYTES).differs(_IDLE))
        _pause(team, loop.values[0], target)
        loop.repeat(loop.values[0] + 1)
    return f


def _state(mailbox: Value) -> Value:
    return mailbox.function.emit(
        INT, f"load atomic i64, {(mailbox + _STATE).pointing_to(INT)} acquire, align 8"
    )


def _set_state(mailbox: Value, state: int) -> None:
    mailbox.function.do(f"store atomic i64 {state}, {(mailbox + _STATE).pointing_to(INT)} release, align 8")


def _claim(mailbox: Value, state: int) -> Value:
    """Whether this thread is the one that got the posted share."""
    f, address = mailbox.function, (mailbox + _STATE).pointing_to(INT)
    pair = f.emit(Type("{i64, i1}"), f"cmpxchg {address}, i64 {_POSTED}, i64 {state} acq_rel acquire")
    return f.emit(Type("i1"), f"extractvalue {pair}, 1")


def _pause(team: Value, spins: Value, target: Target) -> None:
    f = team.function
    if target.is_x86:
        f.intrinsic("x86.sse2.pause", VOID)
    else:
        f.intrinsic("aarch64.isb", VOID, f.value(15, WORD))
    with f.when((spins & _SPINS_TO_YIELD - 1).equals(0)):
        f.call((team + YIELD_OFFSET).load(POINTER), result=WORD)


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
