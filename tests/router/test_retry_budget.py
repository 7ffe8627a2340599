from kvbus.router.stages.retries import RetryBudget


def test_retries_that_are_refused_again_stay_near_a_tenth_of_all_requests():
    budget, retries = RetryBudget(), 0
    for requests in range(1, 1001):
        budget.earn(requests, now=0)
        while budget.allows_retry:
            budget.note_wasted_retry()
            retries += 1
    budget.earn(1000, now=1)
    assert (100 <= retries <= 110, budget.allows_retry) == (True, True)
