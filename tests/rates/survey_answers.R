# Writes survey.csv, a simulated survey, and R's rates for it. Run from this directory: Rscript survey_answers.R
library(survey)
options(survey.lonely.psu = "adjust")
set.seed(1)
row_count <- 240
rows <- data.frame(
  stratum = sample(c("north", "east", "south", "west"), row_count, TRUE), unit = sample(4, row_count, TRUE),
  g = sample(c("a", "b"), row_count, TRUE), adult = rbinom(row_count, 1, 0.7),
  t = round(runif(row_count, 0.5, 2), 2), w = round(rlnorm(row_count, 4, 0.6), 1)
)
rows$unit[rows$stratum == "west"] <- 1 # a stratum with one unit
rows$adult[rows$stratum == "east" & rows$unit == 2] <- 0 # a unit outside the subpopulation
rows$y <- rpois(row_count, rows$t * rows$unit / 2)
write.csv(rows, "survey.csv", row.names = FALSE, quote = FALSE)

clustered <- svydesign(~unit, strata = ~stratum, weights = ~w, data = rows, nest = TRUE)
designs <- list(
  clustered = clustered, subpopulation = subset(clustered, adult == 1),
  stratified = svydesign(~1, strata = ~stratum, weights = ~w, data = rows),
  unstratified = svydesign(~ interaction(stratum, unit, drop = TRUE), weights = ~w, data = rows)
)
answers <- do.call(rbind, lapply(names(designs), function(name) {
  design <- designs[[name]]
  ratios <- svyby(~y, ~g, design, svyratio, denominator = ~t)
  model <- svyglm(y ~ 0 + g + offset(log(t)), design, family = quasipoisson, control = list(epsilon = 1e-14))
  limits <- exp(confint(model, ddf = degf(design)))
  data.frame(design = name, g = ratios$g, rate = coef(ratios), se = SE(ratios), lower = limits[, 1], upper = limits[, 2])
}))
write.csv(answers, "survey_answers.csv", row.names = FALSE, quote = FALSE)
