"""The words of the table that describes a 2-D window to the pooling loops. Imports no Numba."""

(
    HEIGHT,
    WIDTH,
    OUT_HEIGHT,
    OUT_WIDTH,
    ROW_STRIDE,
    COLUMN_STRIDE,
    TOP,
    LEFT,
    ROW_SPAN,
    BAND,  # output rows that are staged together
    ROW_PITCH,
    PHASE_COUNT,
    TAP_COUNT,
    # The rest hold where in the table a list begins.
    PHASES,  # for each remainder: its first real staged cell, that cell's column, and the number of real cells
    TAPS,  # for each tap: its offset among the staged cells, and its offset in a plane
    ROW_NOTES,  # for each output row, and then for each output column: a maximum's first real cell,
    COLUMN_NOTES,  # or an average's number of cells
    WORDS,
) = range(18)
