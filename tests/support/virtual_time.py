"""An asyncio loop whose clock jumps to the next timer instead of waiting for it."""

import asyncio


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector.select = self._skip

    def time(self):
        return self._now

    def _skip(self, timeout):
        assert timeout is not None, "nothing is left that could wake the loop"
        self._now += timeout
        return []


def run_in_virtual_time(coroutine):
    loop = VirtualTimeLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks) if tasks else asyncio.sleep(0))
        loop.close()
