"""Correct programs that use threads, signals, callbacks and errors in unusual ways."""

from tests.programs import dist, os, pytest, rankcheck, signal, sys, threading, time, timedelta, torch


def test_a_daemon_thread_that_is_still_held_at_exit(run):
    def program(rank):
        dist.init_process_group("gloo")
        if rank == 0:
            threading.Thread(target=dist.recv, args=(torch.zeros(1), 1), daemon=True).start()
            time.sleep(0.3)
        while rank and not os.path.exists("status-0"):
            time.sleep(0.1)

    run(program, init=False).assert_clean()


def test_a_server_outlives_one_of_its_workers(run):
    def program(rank):
        if rank == 0:
            with pytest.raises(RuntimeError):
                dist.irecv(torch.zeros(1), 1).wait()
            dist.send(torch.ones(1), 2)
        elif rank == 1:
            os._exit(0)
        else:
            dist.recv(torch.zeros(1), 0)

    job = run(program, 3)
    assert job.codes == [0, 0, 0], job.output


def test_a_batch_posted_after_its_peer_has_gone_is_reported(run):
    def program(rank):
        while rank == 0 and not os.path.exists("status-1"):
            time.sleep(0.1)
        if rank == 0:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.zeros(1), 1)])[0].wait()  # <-

    run(program).assert_fault("missing", suspects=[1])


def test_a_wait_may_be_longer_than_the_groups_timeout(run):
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 0:
            dist.irecv(torch.zeros(1), 1, group).wait(timedelta(seconds=100))
        else:
            time.sleep(4)
            dist.send(torch.ones(1), 0, group)

    run(program).assert_clean()


@pytest.mark.parametrize("rescuer", ["callback", "timer"])
def test_a_callback_or_a_timer_may_break_a_cycle(run, rescuer):
    def program(rank):
        pair, rescue = dist.new_group([0, 2]), lambda *_: dist.send(torch.ones(1), 1)
        if rank == 0:
            if sys.argv[1] == "callback":
                dist.all_reduce(torch.ones(1), group=pair, async_op=True).get_future().then(rescue)
            else:
                timer = threading.Timer(3, rescue)
                timer.daemon = True
                timer.start()
            dist.recv(torch.zeros(1), 1)
        elif rank == 1:
            dist.recv(torch.zeros(1), 0)
            dist.send(torch.ones(1), 0)
        elif sys.argv[1] == "callback":
            time.sleep(4)
            dist.all_reduce(torch.ones(1), group=pair)
        dist.barrier()

    run(program, 3, args=[rescuer]).assert_clean()


@pytest.mark.parametrize("handler", ["communicates", "raises"])
def test_a_call_that_a_signal_interrupts_still_comes_first(run, handler):
    def program(rank):
        def on_alarm(number, _):
            signal.signal(number, signal.SIG_DFL)
            open("signalled", "w").close()
            if sys.argv[1] == "raises":
                raise InterruptedError
            dist.barrier()

        total = torch.ones(1)
        if rank == 0:
            signal.signal(signal.SIGALRM, on_alarm)
            signal.alarm(1)
            try:
                dist.all_reduce(total)
            except InterruptedError:
                dist.barrier()
        else:
            while not os.path.exists("signalled"):
                time.sleep(0.1)
            dist.all_reduce(total)
            dist.barrier()
        dist.barrier()
        assert total.item() == 2

    run(program, args=[handler]).assert_clean()


def test_an_async_call_times_out_with_the_backend(run):
    def program(rank):
        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank == 0:
            with pytest.raises(rankcheck.DesyncTimeoutError, match="rank 1"):
                dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
        while rank and not os.path.exists("status-0"):
            time.sleep(0.1)

    job = run(program)
    assert job.codes == [0, 0], job.output
