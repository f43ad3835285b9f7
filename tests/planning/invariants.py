def assert_valid_default(machine, plan):
    housekeeping = plan.housekeeping
    assert housekeeping | plan.isolated == machine.online
    assert not housekeeping & plan.isolated
    assert plan.isolated
    assert machine.whole_cores(housekeeping) == housekeeping
    assert machine.online.first in housekeeping
    if len(machine.online) >= 32:
        assert len(housekeeping) <= len(machine.online) / 5
