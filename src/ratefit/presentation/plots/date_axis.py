"""Calendar ticks for an axis whose coordinates are decimal years."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num, num2date

from ratefit.data.decimal_years import convert_days_to_years, convert_years_to_days

_MAX_HORIZONTAL_CHARACTERS = 50  # of all tick labels, beyond which they would overlap


def configure_date_axis(ax: Axes, first_year: float, last_year: float) -> None:
    epoch = date2num(np.datetime64("1970-01-01"))
    first, last = convert_years_to_days(np.array([first_year, last_year])) + epoch
    locator = AutoDateLocator(minticks=3, maxticks=8)
    ticks = np.asarray(locator.tick_values(num2date(first), num2date(last)))
    ticks = ticks[(ticks >= first) & (ticks <= last)]
    # An offset would hold the year, so each format names it where the ticks are finer than years.
    formats = ["%Y", "%Y-%m", "%Y-%m-%d", "%Y-%m-%d\n%H:%M", "%Y-%m-%d\n%H:%M", "%H:%M:%S"]
    formatter = ConciseDateFormatter(locator, formats=formats, zero_formats=formats, show_offset=False)
    if len(ticks) > 1:
        ax.set_xticks(convert_days_to_years(ticks - epoch), formatter.format_ticks(ticks.tolist()))
    if sum(len(label.get_text()) for label in ax.get_xticklabels()) > _MAX_HORIZONTAL_CHARACTERS:
        ax.tick_params("x", labelrotation=30)
