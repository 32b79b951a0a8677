import pytest
import torch

from gtrain.kernels.cpu import threads
from gtrain.memory import buffers

LARGE = (1024, 256)


def test_memory_is_reused_only_once_nothing_refers_to_it():
    with buffers.reusing():
        first = buffers.empty(LARGE, torch.float32).fill_(1)
        address, view = first.data_ptr(), first[5]
        del first
        second = buffers.empty(LARGE, torch.float32).fill_(2)
        assert second.data_ptr() != address
        assert (view == 1).all()
        del view
        assert buffers.empty(LARGE, torch.float32).data_ptr() == address


def test_a_failed_allocation_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert buffers.is_out_of_memory(caught.value)
    assert not buffers.is_out_of_memory(RuntimeError("shapes differ"))


@pytest.mark.parametrize("openmp", [True, False])
def test_parts_cover_the_rows_and_errors_arrive(monkeypatch, openmp):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_entry", lambda: None)
    parts = threads.over_rows(range, 100, 1 << 30)
    assert len(parts) > 1
    assert [row for part in parts for row in part] == list(range(100))
    with pytest.raises(ZeroDivisionError):
        threads.over_rows(lambda start, stop: 1 / start, 100, 1 << 30)


@pytest.mark.parametrize(("count", "expected"), [(1, [1] * 4), (2, [4, 8, 8, 8]), (16, [1, 16, 32, 64])])
def test_more_threads_need_more_work_for_a_part(monkeypatch, count, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    monkeypatch.setattr(threads, "_openmp_entry", lambda: None)
    assert [len(threads.over_rows(range, 100, units << 18)) for units in (4, 40, 300, 9000)] == expected
