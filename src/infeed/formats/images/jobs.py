"""The columns of a job: an int64 row that tells the kernels how to make one image.

A box of the stored picture is resized. A window of the result, which padding may extend past its edges, is then
turned as a `Turn` says. All places and sizes are those of the stored picture, except the result's own.
"""

# The picture's size and turn, which are given. Placing adds the flip to the turn.
PICTURE_ROWS, PICTURE_COLUMNS, TRANSPOSED, UPSIDE_DOWN, MIRRORED = range(5)
# Placing fills these in. First the result's size, or a height of 0 if the window does not fit.
HEIGHT, WIDTH = 5, 6
# The pixels that need decoding, and by how much they may be reduced. Then how many random numbers were used.
NEEDED_TOP, NEEDED_LEFT, NEEDED_BOTTOM, NEEDED_RIGHT, MOST_REDUCTION, DRAWS_USED = range(7, 13)
# Each of these is two columns: down, then across.
BOX_START, BOX_SIZE, RESIZED, WINDOW_START, WINDOW_SIZE = range(13, 23, 2)
# The decoded pixels: their address (0 skips the job), their size, where they begin at full scale, and their
# reduction. Then the filter, and where the result goes.
SOURCE, SOURCE_SIZE, SOURCE_START, REDUCTION, FILTER, TARGET = 23, 24, 26, 28, 29, 30
# The same for all the jobs of one call.
CHANNELS, PIXEL_BYTES, RESULT_PIXEL_BYTES, CHANNELS_FIRST, PADDING_MODE = range(31, 36)
COLUMNS = 36

# A filter's number is its radius in pixels, before it is widened for shrinking.
NEAREST, BILINEAR, BICUBIC, LANCZOS = range(4)

# The kinds of step. An augmentation is a float64 row with its kind and then its numbers.
NOTHING, RESIZE, PICK, CONVERT, ERASE, WARP, SHARPEN, SATURATE, SHIFT_HUE = range(9)
BRIGHTNESS, CONTRAST, POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE = TONES = range(9, 15)
KINDS = 15
STEP_COLUMNS = 14
