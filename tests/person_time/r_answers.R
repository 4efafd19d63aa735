# Writes cohort.csv, a simulated cohort, and R's answers for it. Run from this directory: Rscript r_answers.R
library(survival)
set.seed(1)
n <- 300
cohort <- data.frame(
  age = round(runif(n, 30, 85), 2), year = round(runif(n, 1980, 2005), 2),
  years = round(rexp(n, 1 / 9), 3) + 0.0005, died = rbinom(n, 1, 0.5), sex = sample(c("F", "M"), n, TRUE)
)
write.csv(cohort, "cohort.csv", row.names = FALSE, quote = FALSE)

band <- function(at_entry, edges) tcut(at_entry, c(edges, 1e4), labels = edges)
cells <- pyears(
  Surv(years, died) ~ band(age, c(30, 50, 65, 80)) + band(year, c(1980, 1995, 2005)) + band(0 * age, c(0, 2.5)) + sex,
  cohort, scale = 1, data.frame = TRUE
)$data
names(cells) <- c("age", "year", "since_entry", "sex", "exposure", "people", "events")
write.csv(cells[names(cells) != "people"], "pyears.csv", row.names = FALSE, quote = FALSE)

exact <- expand.grid(a = c(0, 1, 7, 250), b = c(0, 3, 90))[-1, ]
exact[c("lower", "upper", "ratio_lower", "ratio_upper")] <- t(mapply(function(a, b) c(
  poisson.test(a, 40, conf.level = 0.9)$conf.int, poisson.test(c(a, b), c(40, 25), conf.level = 0.9)$conf.int
), exact$a, exact$b))
write.csv(exact, "poisson_test.csv", row.names = FALSE, quote = FALSE)
