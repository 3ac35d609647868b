"""Threads that run in the work's own process."""

import signal
import threading

# These are for the thread that caused them, and a crash reporter must still get them.
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGSYS", "SIGTRAP")


def start_deaf(thread: threading.Thread) -> threading.Thread:
    """Start it with signals blocked.

    The kernel gives a signal to any thread that will have it. If the work blocks SIGTERM while it saves a
    checkpoint, a thread of ours would take the signal, and end the process.
    """
    if not hasattr(signal, "pthread_sigmask"):
        thread.start()
        return thread
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.Signals[name] for name in _FAULTS})
        thread.start()  # it inherits the mask, so there is no moment without it
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread
