import threading

from input_pipeline._src.base import threads


def test_idle_threads_end(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_S", 0.01)
    pool = threads.Pool("test", 1)
    for _ in range(2):
        thread = pool.submit(threading.current_thread).result(60)
        thread.join(60)
        assert not thread.is_alive()
