import asyncio
import threading
import time
from contextlib import ExitStack

import pytest
import uvloop

from tests.support.processes import truth_server
from ttft.net.listener import listen, url_of
from ttft.proxy.assembly import dispatch_for
from ttft.proxy.server import Proxy
from ttft.proxy.settings import ProxySettings


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def truth(stack):
    return lambda flags="": stack.enter_context(truth_server(f"--ttft-ms 5 --itl-ms 2 {flags}"))


class Running:
    def __init__(self, urls, fallback, settings):
        self.said, self.lines, self._written = [], [], threading.Condition()
        listener = listen("127.0.0.1", 0)
        self.address, self.url = listener.getsockname(), url_of(listener.getsockname())
        settings = ProxySettings(urls, fallback_url=fallback, **settings)
        self.dispatch = dispatch_for(settings, self.said.append)
        self.proxy = Proxy(self.dispatch, listener, self._write, say=self.said.append)

    def _write(self, record):
        with self._written:
            self.lines.append(record)
            self._written.notify_all()

    def wait_for(self, is_so):
        deadline_s = time.monotonic() + 10
        with self._written:
            while not self._written.wait_for(is_so, 0.05):  # What is said wakes nobody.
                assert time.monotonic() < deadline_s, (self.lines, self.said)

    def records(self, count):
        self.wait_for(lambda: len(self.lines) >= count)
        assert len(self.lines) == count
        return sorted(self.lines, key=lambda record: record.due_at)


@pytest.fixture
def proxy(stack):
    """Starts proxies on a loop in this process, which is quicker than a process for each."""
    loop, tasks, errors = uvloop.new_event_loop(), [], []
    loop.set_exception_handler(lambda _, context: errors.append(context))
    (thread := threading.Thread(target=loop.run_forever)).start()

    def start(*urls, fallback=None, **settings):
        running, ready = Running(urls, fallback, settings), threading.Event()
        work = running.proxy.serve(ready.set, running.said.append)
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(work)))
        assert ready.wait(10)
        return running

    async def stop():
        while waiting := [task for task in tasks if not task.done()]:
            for task in waiting:
                task.cancel()
            await asyncio.sleep(0.01)
        await asyncio.gather(*tasks)
        await asyncio.sleep(0.01)

    yield start
    asyncio.run_coroutine_threadsafe(stop(), loop).result(10)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
    assert errors == []
