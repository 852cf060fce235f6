import itertools
from dataclasses import dataclass, field

import pytest

from airflow_fastpod.kube.errors import QuotaError
from airflow_fastpod.launcher.admission.quota import QuotaHolds
from airflow_fastpod.launcher.admission.unschedulable import UnschedulableShapes

_serial = itertools.count()


@dataclass(eq=False)
class Call:
    shape: str = "big"
    rank: tuple = field(default_factory=lambda: (0, next(_serial)))
    is_over: bool = False

    def __lt__(self, other):
        return self.rank < other.rank


def refusal(requested="", used="", limited=""):
    return QuotaError("full", "quota", requested, used, limited)


class Namespace:
    """The holds in front of a quota with room for so many pods."""

    def __init__(self, held=100, shapes=("big",)):
        self.now, self.room, self.pods_alive = 0.0, 0, True
        self.rounds, self.refused_at, self.admitted = [], [], []
        self.holds = QuotaHolds(30, lambda: self.now)
        for shape in shapes:
            for _ in range(held):
                self.offer(Call(shape))

    def offer(self, call):
        if self.holds.hold_back(call):
            return
        if self.room or call.shape == "small":
            self.room -= call.shape != "small"
            self.admitted.append(call)
            self.holds.admitted(call)
        else:
            self.refused_at.append(self.now)
            self.holds.refused(call, refusal())

    def run(self, seconds):
        for _ in range(round(seconds * 100)):
            self.now += 0.01
            if released := self.holds.release(pods_alive=self.pods_alive):
                self.rounds.append(len(released))
                for call in released:
                    self.offer(call)


def test_one_probe_at_a_time_with_capped_back_off():
    space = Namespace()
    space.run(60)
    gaps = [later - earlier for earlier, later in itertools.pairwise(space.refused_at)]
    assert set(space.rounds) == {1}
    assert gaps[0] < 0.6
    assert all(2 <= gap <= 4.1 for gap in gaps[3:])
    assert len({round(gap, 2) for gap in gaps[3:]}) > 3, "no jitter"


def test_no_second_round_while_one_is_out():
    space = Namespace()
    space.now += 10
    (probe,) = space.holds.release(pods_alive=True)
    space.now += 10
    assert space.holds.release(pods_alive=True) == []
    space.holds.no_verdict(probe)
    assert len(space.holds.release(pods_alive=True)) == 1


def test_room_is_filled_in_growing_batches_that_stop_at_a_refusal():
    space = Namespace()
    space.room = 20
    while space.room:
        space.run(0.01)
    assert space.rounds == [1, 2, 4, 8, 16]
    assert len(space.refused_at) == 2


def test_each_pod_that_ends_lets_one_in_at_once_without_a_refusal():
    space = Namespace()
    space.run(0.1)
    for done in range(1, 60):
        space.room += 1
        space.holds.pod_ended()
        space.run(0.02)
        assert len(space.admitted) == done
    assert len(space.refused_at) == 1


def test_end_that_the_quota_controller_has_yet_to_count_is_tried_again_soon():
    space = Namespace()
    space.run(20)
    space.holds.pod_ended()
    space.run(0.2)
    space.room = 1
    space.run(0.6)
    assert len(space.admitted) == 1


def test_highest_priority_goes_first_across_shapes():
    space = Namespace(held=2, shapes=("a", "b"))
    space.offer(urgent := Call("b", (-9, 0)))
    space.run(0.1)
    space.room = 1
    space.holds.pod_ended()
    space.run(0.01)
    assert space.admitted == [urgent]


def test_many_shapes_do_not_multiply_the_refused_calls():
    space = Namespace(held=1, shapes=range(300))
    space.run(10)
    assert len(space.refused_at) <= 300 + 10 * 25


def test_reservation_stops_overtakers_but_not_for_ever():
    space = Namespace(held=1)
    space.offer(Call("small"))
    space.run(31)
    space.offer(second := Call("small"))
    space.run(55)
    assert second not in space.admitted
    space.run(5)
    assert second in space.admitted


def test_reservation_ends_when_no_pod_of_ours_is_left_to_make_room():
    space = Namespace(held=1)
    space.offer(Call("small"))
    space.run(31)
    space.offer(second := Call("small"))
    space.pods_alive = False
    space.run(0.01)
    assert second in space.admitted


def test_quota_is_idle_once_its_calls_are_cancelled():
    holds, call = QuotaHolds(30, lambda: 0), Call()
    holds.refused(call, refusal())
    call.is_over = True
    assert holds.release(pods_alive=False) == []
    assert holds.is_idle


def test_unschedulable_shape_lets_two_out_for_each_pod_placed():
    holds = UnschedulableShapes(1, 120, lambda: 0)
    assert holds.hold_back(Call()) is None
    holds.unschedulable("big", "uid", "0/3 nodes")
    calls = [Call() for _ in range(5)]
    assert all("0/3 nodes" in holds.hold_back(call) for call in calls)
    assert holds.hold_back(Call("other")) is None
    assert holds.release() == []
    holds.placed_or_gone("big", "uid")
    assert holds.release() == calls[:2]
    holds.unschedulable("big", "next", "0/3 nodes")
    assert holds.release() == []


@pytest.mark.parametrize("shapes", [100, 2000])
def test_small_pod_that_now_fits_is_found_whatever_the_number_of_shapes(shapes):
    now, free, refused = [0.0], [0], []
    holds = QuotaHolds(30, lambda: now[0])

    def offer(call):
        if holds.hold_back(call):
            return False
        if call.shape <= free[0]:
            holds.admitted(call)
            return True
        refused.append(call)
        holds.refused(call, refusal(f"cpu={call.shape}", f"cpu={9000 - free[0]}", "cpu=9000"))
        return False

    def run(seconds):
        for _ in range(seconds * 20):
            now[0] += 0.05
            if any([offer(call) for call in holds.release(pods_alive=True)]):  # noqa: C419
                return True
        return False

    for size in (*range(10, 10 + shapes), 1):
        offer(Call(size))
    assert not run(20)
    assert len(refused) < shapes + 30, "one probe answers for all the larger shapes"
    free[0] = 1
    assert run(5)
