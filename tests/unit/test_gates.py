import itertools
from dataclasses import dataclass, field

from airflow_fastpod.launcher.placement_gate import PlacementGate
from airflow_fastpod.launcher.quota_gate import QuotaGate

_serial = itertools.count()


@dataclass(eq=False)
class Waiter:
    shape: str = "big"
    rank: tuple = field(default_factory=lambda: (0, next(_serial)))
    over: bool = False

    def __lt__(self, other):
        return self.rank < other.rank


class Namespace:
    """A gate in front of a quota with room for so many pods."""

    def __init__(self, held=100, shapes=("big",)):
        self.now, self.room, self.pods_alive = 0.0, 0, True
        self.rounds, self.refused_at, self.admitted = [], [], []
        self.gate = QuotaGate(30, lambda: self.now)
        for shape in shapes:
            for _ in range(held):
                self.offer(Waiter(shape))

    def offer(self, waiter):
        if self.gate.hold_back(waiter):
            return
        if self.room or waiter.shape == "small":
            self.room -= waiter.shape != "small"
            self.admitted.append(waiter)
            self.gate.admitted(waiter)
        else:
            self.refused_at.append(self.now)
            self.gate.refused(waiter, "full")

    def run(self, seconds):
        for _ in range(round(seconds * 100)):
            self.now += 0.01
            if released := self.gate.release(pods_alive=self.pods_alive):
                self.rounds.append(len(released))
                for waiter in released:
                    self.offer(waiter)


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
    (probe,) = space.gate.release(pods_alive=True)
    space.now += 10
    assert space.gate.release(pods_alive=True) == []
    space.gate.no_verdict(probe)
    assert len(space.gate.release(pods_alive=True)) == 1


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
        space.gate.pod_ended()
        space.run(0.02)
        assert len(space.admitted) == done
    assert len(space.refused_at) == 1


def test_end_that_the_quota_controller_has_yet_to_count_is_tried_again_soon():
    space = Namespace()
    space.run(20)
    space.gate.pod_ended()
    space.run(0.2)
    space.room = 1
    space.run(0.6)
    assert len(space.admitted) == 1


def test_highest_priority_goes_first_across_shapes():
    space = Namespace(held=2, shapes=("a", "b"))
    space.offer(urgent := Waiter("b", (-9, 0)))
    space.run(0.1)
    space.room = 1
    space.gate.pod_ended()
    space.run(0.01)
    assert space.admitted == [urgent]


def test_many_shapes_do_not_multiply_the_refused_calls():
    space = Namespace(held=1, shapes=range(300))
    space.run(10)
    assert len(space.refused_at) <= 300 + 10 * 25


def test_reservation_stops_overtakers_but_not_for_ever():
    space = Namespace(held=1)
    space.offer(Waiter("small"))
    space.run(31)
    space.offer(second := Waiter("small"))
    space.run(55)
    assert second not in space.admitted
    space.run(5)
    assert second in space.admitted


def test_reservation_ends_when_no_pod_of_ours_is_left_to_make_room():
    space = Namespace(held=1)
    space.offer(Waiter("small"))
    space.run(31)
    space.offer(second := Waiter("small"))
    space.pods_alive = False
    space.run(0.01)
    assert second in space.admitted


def test_gate_is_idle_once_its_waiters_are_cancelled():
    gate, waiter = QuotaGate(30, lambda: 0), Waiter()
    gate.refused(waiter, "full")
    waiter.over = True
    assert gate.release(pods_alive=False) == []
    assert gate.idle


def test_placement_gate_lets_two_out_for_each_pod_placed():
    gate = PlacementGate(1, 120, lambda: 0)
    assert gate.hold_back(Waiter()) is None
    gate.unschedulable("big", "uid", "0/3 nodes")
    waiters = [Waiter() for _ in range(5)]
    assert all("0/3 nodes" in gate.hold_back(waiter) for waiter in waiters)
    assert gate.hold_back(Waiter("other")) is None
    assert gate.release() == []
    gate.placed_or_gone("big", "uid")
    assert gate.release() == waiters[:2]
    gate.unschedulable("big", "next", "0/3 nodes")
    assert gate.release() == []
