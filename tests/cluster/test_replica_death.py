from concurrent.futures import ThreadPoolExecutor

import pytest
from support.local import body, eventually
from support.synthetic import choice


@pytest.mark.slow
def test_a_real_models_answers_survive_the_death_of_a_replica(cluster, http):
    def answer(state):
        return http.post("/v1/systemone", json=body(state, choice(4))).json()["answers"]["q"]["probabilities"]

    def replicas():
        return cluster.processes("replica-HuggingFaceTB")

    states = [f"Message {n}." for n in range(8)]
    expected = list(map(answer, states))
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(answer, states)
        first = next(answers)
        (victim, _) = replicas()
        victim.kill()
        assert [first, *answers] == [pytest.approx(one, abs=1e-3) for one in expected]
    eventually(lambda: len(set(replicas()) - {victim}) == 2, 120)
