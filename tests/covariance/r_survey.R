# Writes survey.csv (synthetic) and r_survey.json, the answers of R's survey package. Run it in this directory.
library(survey)
set.seed(20)
n <- 400
stratum <- sample(6, n, TRUE)
unit <- ifelse(stratum == 6, 1, sample(4, n, TRUE))  # labels repeat across strata, and stratum 6 has one unit
d <- data.frame(stratum, unit, x = round(rnorm(n), 3), b = rbinom(n, 1, 0.4), t = round(runif(n, 0.5, 2), 3))
d$w <- round(exp(rnorm(n, 3 + stratum / 4, 0.4)), 2)
d$y <- rpois(n, d$t * exp(0.3 * d$x + 0.4 * d$b + rnorm(30, 0, 0.3)[4 * stratum + unit]))
d$adult <- as.integer(runif(n) < 0.7 & !(stratum == 1 & unit == 2))  # one unit is outside the subpopulation
write.csv(d, "survey.csv", row.names = FALSE)
options(survey.lonely.psu = "adjust")
describe <- function(design) {
  fit <- svyglm(y ~ x + b + offset(log(t)), design, family = quasipoisson(), control = list(epsilon = 1e-13))
  list(coef = unname(coef(fit)), vcov = unname(vcov(fit)), df = degf(design))
}
full <- svydesign(~unit, strata = ~stratum, weights = ~w, data = d, nest = TRUE)
d$psu <- paste(d$stratum, d$unit)
jsonlite::write_json(list(
  full = describe(full),
  subpopulation = describe(subset(full, adult == 1)),
  strata_only = describe(svydesign(~1, strata = ~stratum, weights = ~w, data = d)),
  strata_subpopulation = describe(subset(svydesign(~1, strata = ~stratum, weights = ~w, data = d), adult == 1)),
  units_only = describe(svydesign(~psu, weights = ~w, data = d)),
  weights_only = describe(svydesign(~1, weights = ~w, data = d))
), "r_survey.json", digits = NA, auto_unbox = TRUE)
