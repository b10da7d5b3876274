import pytest

pytest.register_assert_rewrite("launch.jobs", "launch.mpi_cases")


@pytest.fixture
def jobs(tmp_path):
    from launch.jobs import Jobs

    jobs = Jobs(tmp_path)
    yield jobs
    jobs.close()
