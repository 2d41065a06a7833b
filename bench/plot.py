"""The plots of the docs, drawn with gnuplot."""
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import size_text
from hosts import Run
from peers import output

TERMINALS = {".svg": "svg size 760,340 dynamic font 'sans-serif,13' background 'white'",
             ".png": "pngcairo size 1140,510 font 'sans,14'"}


@dataclass(frozen=True)
class Panel:
    title: str
    lines: Mapping[str, Sequence[float]]


def draw(path: Path, script: str) -> None:
    quoted = str(path).replace("'", "''")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(f"set encoding utf8\nset terminal {TERMINALS[path.suffix]} noenhanced\n"
                   f"set output '{quoted}'\nset border 3\nset tics nomirror\nset grid ytics\n{script}")
        file.flush()
        output(["gnuplot", file.name])


def draw_against_size(panels: Sequence[Panel], sizes: Sequence[int], label: str, path: Path) -> None:
    styles = ("linewidth 2 linecolor '#0072b2'", "linewidth 2 linecolor '#d55e00'",
              "dashtype 2 linecolor '#555555'")
    tics = ", ".join(f"'{size_text(size)}' {size}" for size in sizes[::5])
    script = (f"set multiplot layout 1,{len(panels)}\nset logscale xy\nset xtics ({tics}) font ',10'\n"
              f"set xrange [{sizes[0]}:{sizes[-1]}]\nset ylabel '{label}'\nset key top left Left reverse\n")
    for panel in panels:
        plots = ", ".join(f"'-' with lines {style} title '{name}'"
                          for name, style in zip(panel.lines, styles))
        script += f"set title '{panel.title}'\nplot {plots}\n"
        for values in panel.lines.values():
            script += "".join(f"{size} {value}\n" for size, value in zip(sizes, values)) + "e\n"
    draw(path, script + "unset multiplot\n")


def draw_failover(run: Run, title: str, rail_names: Sequence[str], path: Path) -> None:
    """Each rail's throughput through a cut and a recovery."""
    cut_s, healed_s = run.events_s
    # Every sample is a step of its own width, with no smoothing.
    points = "\n".join(f"{time_s:.3f} {sample.gbit_per_s[0]:.2f} {sample.gbit_per_s[1]:.2f}"
                       for sample in run.samples for time_s in (sample.start_s, sample.end_s))
    script = f"""
$run << END
{points}
END
set title '{title}'
set xlabel 'seconds'
set ylabel 'Gbit/s acknowledged'
set xrange [0:{run.samples[-1].end_s:.3f}]
set yrange [0:*]
set offsets 0, 0, 0.3, 0
set key below
set object rectangle from {cut_s:.3f}, graph 0 to {healed_s:.3f}, graph 1 back \\
    fillcolor '#eeeeee' fillstyle solid noborder
set label 'black hole' at {(cut_s + healed_s) / 2:.3f}, graph 0.93 center
plot $run using 1:2 with lines linewidth 2 linecolor '#0072b2' title '{rail_names[0]}', \\
     $run using 1:3 with lines linewidth 2 linecolor '#d55e00' title '{rail_names[1]}'
"""
    draw(path, script)
