"""Draws each rail's throughput through a cut and a recovery, with gnuplot."""
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hosts import Run
from peers import output

TERMINALS = {".svg": "svg size 760,340 dynamic font 'sans-serif,13' background 'white'",
             ".png": "pngcairo size 1140,510 font 'sans,14'"}


def draw_failover(run: Run, title: str, rail_names: Sequence[str], path: Path) -> None:
    cut_s, healed_s = run.events_s
    # Every sample is a step of its own width, with no smoothing.
    points = "\n".join(f"{time_s:.3f} {sample.gbit_per_s[0]:.2f} {sample.gbit_per_s[1]:.2f}"
                       for sample in run.samples for time_s in (sample.start_s, sample.end_s))
    script = f"""
$run << END
{points}
END
set terminal {TERMINALS[path.suffix]} noenhanced
set output '{str(path).replace("'", "''")}'
set title '{title}'
set xlabel 'seconds'
set ylabel 'Gbit/s acknowledged'
set xrange [0:{run.samples[-1].end_s:.3f}]
set yrange [0:*]
set offsets 0, 0, 0.3, 0
set border 3
set tics nomirror
set grid ytics
set key below
set object rectangle from {cut_s:.3f}, graph 0 to {healed_s:.3f}, graph 1 back \\
    fillcolor '#eeeeee' fillstyle solid noborder
set label 'black hole' at {(cut_s + healed_s) / 2:.3f}, graph 0.93 center
plot $run using 1:2 with lines linewidth 2 linecolor '#0072b2' title '{rail_names[0]}', \\
     $run using 1:3 with lines linewidth 2 linecolor '#d55e00' title '{rail_names[1]}'
"""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(script)
        file.flush()
        output(["gnuplot", file.name])
