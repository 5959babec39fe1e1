from pathlib import Path

import pytest

# Long runs whose code the other tests also reach. `make test` leaves them to `make test-slow`.
SLOW = (
    "test_variants_learn",
    "test_the_qualities_are_in_order",
    "test_learns_the_known_optimum[qdt-",
    "test_learns_the_known_optimum[dt-",
    "test_learns_the_known_optimum[edt-",
    "test_learns_the_known_optimum[aac-mixed",
    "test_learns_the_known_optimum[cql-",
    "test_an_interrupted_collection_resumes_exactly[ctrl-c-medium",
    "test_an_interrupted_collection_resumes_exactly[ctrl-c-expert",
    "test_an_interrupted_collection_resumes_exactly[exit-medium",
    "test_stitching_from_home",
    "test_edt_takes_the_good_ending_from_the_bad_start",
    "test_one_body_learns_both_tasks",
    "test_a_reward_that_comes_three_steps_later_is_pursued[s4rl-",
    "test_a_killed_worker_and_ctrl_c_lose_nothing",
    "test_a_run_killed_at_any_moment_ends_as_an_unbroken_one[edt-",
    "test_the_command_prints_what_it_stores",
    "test_two_ray_nodes_give_the_same_numbers",
    "test_a_transformer_is_valued_as_its_simulator_scores_it",
    "test_the_papers_twenty_games_under_one_policy",
    "test_without_its_kl_term_aems_attention_collapses",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.startswith(SLOW):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def shared():
    """The real logs beside the checkout. They are not distributed, so tests that need them skip."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real logs are not beside this checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The tests' networks are too small to gain from more, and threads that wait on a busy core crawl."""
    import torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # for commands that tests start
        torch.set_num_threads(1)
        yield
