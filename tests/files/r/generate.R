# Writes the R files that test_r_data.py reads. Run it in this directory.
cohort <- data.frame(
  smoking = factor(c("never", "current", NA), c("never", "current")),
  country = c("NA", NA, "Perú"),
  count = c(1L, NA, 3L),
  years = c(1.5, NA, 2),
  flag = c(TRUE, NA, FALSE),
  day = as.Date(c("2020-01-02", NA, "1950-01-01")),
  time = as.POSIXct(c("2020-01-02 03:04", NA, NA), tz = "UTC")
)
cohort$died <- structure(c(1, 2, 1), labels = c(Yes = 1, No = 2), class = c("haven_labelled", "double"))
class(cohort) <- c("tbl_df", "tbl", "data.frame")
scalar <- 1
other <- data.frame(x = 1:2)
saveRDS(cohort, "cohort.rds")
saveRDS(cohort, "cohort_bzip2.rds", compress = "bzip2")
save(cohort, scalar, file = "cohort.rda", compress = "xz")
save(cohort, other, file = "two_tables.rda")
saveRDS(data.frame(time = as.POSIXct("2000-01-01", tz = "Europe/Berlin"), f = addNA(factor(c("a", NA)))), "zoned.rds")
saveRDS(scalar, "scalar.rds")
